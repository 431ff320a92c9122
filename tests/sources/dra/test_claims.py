"""Claims that could give a pod another share than it means. The tests play the kubelet."""

import copy

import pytest

from tests.testbed.dra import API, CLAIMS, DraNode, make_claim
from tests.testbed.kubelet import write_cdi_spec
from tests.testbed.rig import uuid
from tests.testbed.waiting import eventually
from tests.webhook.pods import refusal

SOME = {"memory": "1Gi"}
MEMORY = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
NVIDIAS = CLAIMS["other-drivers-config"]["spec"]["devices"]["config"]


def tenant_of(rig, group="gpu0"):
    (tenant,) = rig.wait(group=group, until=lambda status: status["tenants"])["tenants"]
    return tenant


def test_a_missing_unit_and_config_are_refused_at_admission(gated):
    def refused(claim):
        path = f"{API}/namespaces/default/resourceclaims?dryRun=All"
        return refusal(gated.call, "POST", path, claim)

    assert '"4000Mi"' in eventually(lambda: refused(CLAIMS["no-unit"]))
    assert "capacity.requests" in refused(CLAIMS["other-drivers-config"])
    assert [refused(CLAIMS[name]) for name in ("first-available", "unused-request")] == ["", ""]

    either = copy.deepcopy(CLAIMS["first-available"])
    devices = either["spec"]["devices"]
    devices["config"] = copy.deepcopy(NVIDIAS)
    assert "capacity.requests" in refused(either)
    devices["requests"][0]["firstAvailable"][0]["deviceClassName"] = "gpu.nvidia.com"
    assert refused(either) == ""
    devices["config"][0]["requests"] = ["gpu/small"]
    assert "capacity.requests" in refused(either)


def test_the_driver_refuses_them_too_as_for_a_class_of_ones_own(rig, gated, driver):
    for options, capacity, cure in (
        ({}, {"memory": "1Mi"}, '"4000Mi"'),
        ({"config": [NVIDIAS[0] | {"source": "FromClass"}]}, SOME, "capacity.requests"),
    ):
        claim, (pod,) = driver.allocate((0, capacity), **options)
        assert cure in driver.prepare(claim).error
        assert cure in eventually(lambda pod=pod: gated.events(pod, "MpsNotATenant"))[0]
    assert rig.status()["tenants"] == []


def test_a_claim_on_a_gpu_that_the_node_lacks_is_a_violation(gated, driver):
    _, (pod,) = driver.allocate((7, SOME))
    assert uuid(7).lower() in eventually(lambda: gated.events(pod, "MpsNotATenant"))[0]


def test_a_pod_that_was_seen_before_its_claim_was_allocated_becomes_a_tenant(rig, gated, driver):
    gated.bind(pod := driver.pod(claim := make_claim(gated, "default", {})), driver.name)
    driver.allocate((1, SOME))  # once this later pod is a tenant, the first has been seen
    tenant_of(rig, "gpu1")
    driver.reserve(claim, [pod], {"r0": (0, SOME)})
    assert driver.prepare(claim).error == ""
    assert tenant_of(rig)["uid"] == pod["metadata"]["uid"]


def test_a_pod_that_asks_by_extended_resource_is_a_tenant(rig, gated, driver):
    resource = "example.com/shared-gpu"  # as a class's extendedResourceName
    main = {"name": "main", "image": "workload", "resources": {"limits": {resource: 1}}}
    pod = {"metadata": {"generateName": "tenant-", "namespace": "default"}}
    pod = gated.create(pod | {"spec": {"containers": [main]}})
    claim = make_claim(gated, "default", {})
    driver.reserve(claim, [pod], {"r0": (0, {"memory": "15Gi"})})
    mapping = {"containerName": "main", "resourceName": resource, "requestName": "r0"}
    made = {"resourceClaimName": claim["metadata"]["name"], "requestMappings": [mapping]}
    status = {"status": {"extendedResourceClaimStatus": made}}
    gated.call("PATCH", f"{gated.path(pod)}/status", status)
    gated.bind(pod, driver.name)
    assert tenant_of(rig)["share"]["memory_mib"] == 15360


def test_a_whole_gpu_claim_follows_a_new_headroom(rig, gated):
    with DraNode(rig, gated) as driver:
        claim, (pod,) = driver.allocate((0, {"memory": "15Gi"}))
        driver.offers(0)
        assert driver.prepare(claim).error == ""
        driver.set_running(pod)
        assert driver.agent.stop() == 0
        rig.env |= {"MPS_AGENT_HEADROOM": "1G", "MPS_AGENT_NO_THREAD_LIMIT": "true"}
        driver.start()
        eventually(lambda: f"{MEMORY}=0=14336M" in (driver.edits(claim) or {}).get("env", ()))
        assert tenant_of(rig)["share"] == {"memory_mib": 14336, "thread_percentage": None}
        assert "THREAD" not in str(driver.edits(claim))
        assert rig.status()["violations"] == []


def test_a_pod_is_told_when_its_own_limit_is_replaced(gated, driver):
    _, (pod,) = driver.allocate((0, SOME), env=[{"name": MEMORY, "value": "0=256M"}])
    assert MEMORY in eventually(lambda: gated.events(pod, "MpsVariableReplaced"))[0]


@pytest.mark.parametrize(("version", "is_shared"), [("550", True), ("580", False)])
def test_shm_is_shared_only_where_the_driver_needs_it(rig, gated, version, is_shared):
    (rig.nvml / "driver").write_text(version)
    with DraNode(rig, gated, "--shared-shm=auto", prefix=rig.with_shm_tmpfs()) as driver:
        driver.offers(0)
        own = [{"name": "own", "mountPath": "/dev/shm/"}]
        claim, (pod,) = driver.allocate((0, SOME), volumeMounts=own)
        assert driver.prepare(claim).error == ""
        assert ("/dev/shm" in str(driver.edits(claim)["mounts"][2:])) == is_shared
        if is_shared:
            assert "pods on its GPU" in eventually(lambda: gated.events(pod, "MpsShmReplaced"))[0]


def test_a_moved_claim_gets_no_spec_while_the_kubelet_would_add_the_old_gpu(rig, gated):
    rig.gpus(2)
    write_cdi_spec(rig.dir / "cdi", names=[uuid(0), uuid(1)])
    with DraNode(rig, gated) as driver:
        driver.offers(0, 1)
        claim, (first,) = driver.allocate((0, SOME))
        assert f"nvidia.com/gpu={uuid(0)}" in driver.prepare(claim).devices[0].cdi_device_ids
        gated.delete(first)
        driver.reserve(claim, [], {})
        driver.reserve(claim, [second := driver.pod(claim)], {"r0": (1, SOME)})
        gated.bind(second, driver.name)
        assert "without --force" in eventually(lambda: gated.events(second, "MpsWrongGpu"))[0]
        assert driver.edits(claim) is None
