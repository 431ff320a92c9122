"""`kubectl mps doctor`, as an operator and as a pod's owner with no rights beyond its namespace."""

import os
import subprocess

import pytest

from mps_agent.model.codes import Code
from mps_agent.model.status import GroupStatus, State
from mps_agent.node.client import Problem
from mps_agent.tools.cluster.install import Install
from mps_agent.tools.cluster.view import ClusterView
from mps_agent.tools.doctor.cluster import _check, _each_once
from mps_agent.tools.doctor.findings import Finding
from tests.testbed import parts
from tests.testbed.cluster import Refused, define_kind, tenant_pod
from tests.testbed.dra import make_claim, with_claim
from tests.testbed.node import CHART
from tests.testbed.on_call import chart_pod, node_service
from tests.testbed.waiting import eventually
from tests.testbed.webhook import one, render

PIPE = {"name": "mps-agent", "mountPath": "/run/nvidia-mps"}
WIRED = {
    "containers": [{"name": "main", "image": "x", "volumeMounts": [PIPE]}],
    "volumes": [{"name": "mps-agent", "emptyDir": {}}],
}
MPS = {"mps": "true", "gpu_fraction": "0.5"}
NEW_FORM = {"nvidia.com/container.main.gpu-memory.limit": "2G"}
ON_NODE = {"nodeName": "node1"}
UNITS = [{"name": "main", "image": "x", "resources": {"limits": {"mps-agent.io/vgpu": 3}}}]


def container(name, **state):
    return [{"name": name, "image": "x", "imageID": "x", "state": state}]


def examine(on_call, rig, pod, user="viewer"):
    report = on_call.json(rig, "doctor", f"default/{pod['metadata']['name']}", user=user)
    return report, {finding["id"]: finding["message"] for finding in report["findings"]}


@pytest.mark.parametrize(
    ("spec", "annotations", "status", "id", "said"),
    [
        (ON_NODE, {}, {"phase": "Running"}, "no-share", "asks for no share"),
        (ON_NODE, {"gpu_fraction": "0.5"}, {"phase": "Running"}, "no-mps", "does not ask for MPS"),
        (ON_NODE, NEW_FORM, {"phase": "Running"}, "no-mps", "does not ask for MPS"),
        (ON_NODE, MPS, {"phase": "Running"}, "not-wired", "webhook"),
        (WIRED | ON_NODE, MPS, {"phase": "Pending"}, "starting", "has not started it"),
        (WIRED | ON_NODE, MPS, {"phase": "Failed", "message": "evicted"}, "ended", "evicted"),
        (
            WIRED,
            MPS,
            {"conditions": [{"type": "PodScheduled", "status": "False", "message": "no room"}]},
            "unscheduled",
            "no room",
        ),
        (
            ON_NODE | {"containers": UNITS},
            {},
            {"containerStatuses": container("main", waiting={"reason": "X", "message": "2 GPUs"})},
            "container-waits",
            "2 GPUs",
        ),
    ],
)
def test_an_owner_learns_why_a_pod_waits_or_has_no_limit(
    on_call, sim, spec, annotations, status, id, said
):
    cluster = on_call.cluster
    pod = cluster.create(tenant_pod(spec=spec, **annotations))
    cluster.call("PATCH", f"{cluster.path(pod)}/status", {"status": status})
    report, found = examine(on_call, sim, pod, "tenant")
    assert (report["ok"], found.keys() - {"not-checked"}) == (id == "ended", {id})
    assert said in found[id]


def test_a_cluster_without_the_chart(on_call, sim):
    assert [each["id"] for each in on_call.json(sim, "doctor")["findings"]] == ["not-installed"]


def test_an_owner_learns_of_the_wrong_scheduler_and_of_nv_fractions(on_call, sim):
    devices = {"nvidia.com/container.main.gpus.devices": "GPU-1"}
    pod = tenant_pod(spec={"schedulerName": "volcano"}, **MPS, **devices)
    _, found = examine(on_call, sim, on_call.cluster.create(pod), "tenant")
    assert "volcano" in found["not-kai"]
    assert "own MPS daemon" in found["nv-fractions"]


def test_what_keeps_kais_pods_from_mps_is_named_and_not_laid_on_a_full_cluster(on_call, sim):
    def of_cluster():
        return {each["id"]: each["message"] for each in on_call.json(sim, "doctor")["findings"]}

    def waiting(spec, **annotations):
        pod = cluster.create(tenant_pod(spec=spec, mps="true", **annotations))
        unplaced = {"conditions": [{"type": "PodScheduled", "status": "False"}]}
        return cluster.call("PATCH", f"{cluster.path(pod)}/status", {"status": unplaced})

    cluster = on_call.cluster
    unwired = waiting({}, gpu_fraction="0.5")
    by_size = waiting(WIRED, gpu_memory="4000")
    misspelt = waiting(WIRED, gpu_fraction="0.5", **{"mps-agent.io/proceses": "4"})
    assert examine(on_call, sim, unwired)[1].keys() == {"not-wired"}
    assert "mps-agent.io/proceses" in examine(on_call, sim, misspelt)[1]["unknown-annotation"]

    node = {"metadata": {"name": "bare"}, "status": {"allocatable": {"nvidia.com/gpu": "4"}}}
    webhook = one(render("webhook.replicas=1"), "Deployment")
    cluster.call("POST", "/api/v1/nodes", node)
    cluster.apply(webhook)
    try:
        assert examine(on_call, sim, by_size)[1].keys() == {"no-memory-label"}
        node_service(cluster, sim)
        assert "has no pod" in examine(on_call, sim, misspelt)[1]["webhook-down"]
        found = of_cluster()
    finally:
        cluster.call("DELETE", "/api/v1/nodes/bare")
        cluster.kubectl("delete", "deployment", "-n", "mps-agent", webhook["metadata"]["name"])
    assert "has no pod" in found["webhook-down"]
    assert " on bare," in found["no-memory-label"]
    assert unwired["metadata"]["name"] in found["not-wired"]
    assert misspelt["metadata"]["name"] in found["unknown-annotation"]
    assert "webhook-down" not in of_cluster()


def test_a_claim_in_a_cluster_without_our_driver_is_named(on_call, sim):
    claim = make_claim(on_call.cluster, "default", {})["metadata"]["name"]
    pod = on_call.cluster.create(with_claim(tenant_pod(), resourceClaimName=claim))
    assert "offers no GPU" in examine(on_call, sim, pod)[1]["no-gpus"]


def test_a_queue_without_quota_and_a_failed_bind_are_named(on_call, sim):
    def queue(name, quota, parent=""):
        spec = {"parentQueue": parent, "resources": {"gpu": {"quota": quota}}}
        kind = {"apiVersion": "scheduling.run.ai/v2", "kind": "Queue"}
        cluster.apply(kind | {"metadata": {"name": name}, "spec": spec})

    cluster = on_call.cluster
    ready = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
    cluster.call("PATCH", f"{cluster.path(chart_pod(cluster, 'webhook', ''))}/status", ready)
    define_kind(cluster, "Queue", "scheduling.run.ai", "v2")
    pod = cluster.create(tenant_pod(spec=WIRED, **MPS))
    try:
        queue("department", 0)
        queue("default-queue", 2, "department")
        assert '"department" has no quota' in examine(on_call, sim, pod)[1]["no-quota"]
        assert "no-quota" in [each["id"] for each in on_call.json(sim, "doctor")["findings"]]
    finally:
        queue("department", -1)
    assert examine(on_call, sim, pod)[1].keys() == {"unscheduled"}
    with pytest.raises(Refused, match="Invalid value"):
        cluster.label_and_bind(pod, "not a label")
    assert "Invalid value" in examine(on_call, sim, pod, "tenant")[1]["binding-error"]


@pytest.mark.parametrize(
    ("spec", "annotations", "id"),
    [
        (WIRED, MPS | {"mps-agent.io/group": "gone"}, "no-reservation"),
        ({"containers": UNITS}, {}, "not-a-tenant"),
    ],
)
def test_a_running_pod_that_no_agent_lists_has_no_limit(on_call, sim, spec, annotations, id):
    cluster = on_call.cluster
    pod = cluster.create(tenant_pod(spec=spec | ON_NODE, **annotations))
    cluster.call("PATCH", f"{cluster.path(pod)}/status", {"status": {"phase": "Running"}})
    report, found = examine(on_call, sim, pod)
    assert list(found) == [id]
    assert report["limits"] is None
    assert "gets" not in report["summary"]


def test_doctor_and_the_preflight_name_kais_nv_fractions_mode(on_call, sim):
    def ids():
        return {each["id"] for each in on_call.json(sim, "doctor")["findings"]}

    def helm(*words):
        argv = [parts.kubernetes() / "helm", "install", "mps-agent", CHART, "--dry-run=server"]
        argv += ["--kubeconfig", cluster.admin, "-n", "mps-agent", "--take-ownership", *words]
        env = {"HOME": str(sim.dir)}
        return subprocess.run(argv, capture_output=True, text=True, env=env)

    def set_mode(mode, **more):
        config = {
            "apiVersion": "kai.scheduler/v1",
            "kind": "Config",
            "metadata": {"name": "kai-config"},
        }
        cluster.apply(config | {"spec": {"global": {"gpuSharingMode": mode}, **more}})

    cluster = on_call.cluster
    chart_pod(cluster, "webhook", "")
    usual = ids()
    assert not usual & {"nv-fractions", "not-checked"}
    define_kind(cluster, "Config", "kai.scheduler", "v1")
    try:
        set_mode("Disabled")
        assert ids() - usual == {"sharing-off"}
        set_mode(None, admission={"gpuSharing": False})
        assert ids() - usual == {"sharing-off"}
        set_mode("NvFractions")
        assert ids() - usual == {"nv-fractions"}
        assert "runs its own MPS daemon" in helm().stderr
        assert (result := helm("--set=preflight=false")).returncode == 0, result.stderr
    finally:
        set_mode("HamiCore")
    assert (ids(), helm().returncode) == (usual, 0)


def test_a_running_pods_share_violations_and_group(on_call, rig, reserve, pod_cgroups):
    group = reserve(rig)
    node_service(on_call.cluster, rig)
    pod, neighbour = (group.join(1000, 10, spec=WIRED) for _ in range(2))
    worker = rig.spawn(*pod_cgroups.enter(pod), "sleep", 600)
    rig.gpu_processes(f"0 compute {worker.pid} 700 25")
    group.violation("outside_mps")
    eventually(lambda: on_call.cluster.events(pod, "MpsOutsideMps"))
    for user in ("viewer", "tenant"):  # one from the node, and one from the Event
        assert "outside MPS" in examine(on_call, rig, pod, user)[1]["outside-mps"]
    report, found = examine(on_call, rig, neighbour)
    assert (report["ok"], report["limits"]["memory_mib"]) == (True, 1000), found
    assert "no process of it has been seen" in report["summary"]
    assert "cannot count on its share" in examine(on_call, rig, pod)[0]["summary"]

    def shown():
        rows = map(str.split, rig.cli("status", group.name).stdout.splitlines())
        cells = {row[0]: row[1] for row in rows if row}
        return [cells[f"default/{each['metadata']['name']}"] for each in (pod, neighbour)]

    assert shown() == ["no", "?"]
    rig.gpu_processes(f"0 mps {worker.pid} 700 25")
    eventually(lambda: shown() == ["yes", "?"], shown)
    assert "gets 1000 MiB" in examine(on_call, rig, pod)[0]["summary"]
    assert " 1 (1 unused) " in on_call.run(rig, "status").stdout

    group.kill()
    assert "no-agent" in examine(on_call, rig, neighbour)[1]
    (finding,) = on_call.json(rig, "doctor")["findings"]
    assert finding["group"] == f"node1/{group.name}"
    assert "kubectl describe" in finding["cure"]


def test_a_pod_of_another_uid_learns_that_it_must_wait(on_call, sim, reserve):
    group = reserve(sim, env={"MPS_AGENT_NO_MULTI_USER": "true"})
    node_service(on_call.cluster, sim)
    first, second = (
        group.join(1000, 10, spec=WIRED | {"securityContext": {"runAsUser": uid}})
        for uid in (os.geteuid(), 1001234)
    )
    group.ceiling(1000, 10)
    sim.client(group=group.name)
    group.wait(lambda status: status["clients"] and len(status["tenants"]) == 2)
    group.wait(lambda status: any(server["uid"] is not None for server in status["servers"]))
    assert "uid 1001234, and its CUDA" in examine(on_call, sim, second)[1]["uid-must-wait"]
    assert examine(on_call, sim, first)[0]["ok"]
    # The Event goes to whichever is the younger, by the second and then by name.
    (told,) = eventually(
        lambda: [p for p in (first, second) if on_call.cluster.events(p, "MpsUidMustWait")]
    )
    assert "uid-must-wait" in examine(on_call, sim, told, "tenant")[1]


@pytest.mark.parametrize(
    ("code", "id", "severity"),
    [
        (Code.NODE_SILENT, "node-silent", "error"),
        (Code.FORBIDDEN, "forbidden", "error"),
    ],
)
def test_a_nodes_problem_is_one_finding_however_many_groups_it_hides(code, id, severity):
    hidden = [GroupStatus(name=n, state=State.UNKNOWN, reason_code=code, node="n1") for n in "ab"]
    view = ClusterView(hidden, [Problem(code, "why", ["n1"])], Install())
    assert list(_check(view, whole=False)) == [Finding(id, severity, "n1: why", code.cure)]


def test_one_warning_about_many_groups_is_said_once():
    same = [Finding("simulated", "warning", "m", "c", f"node{n}/gpu0") for n in range(573)]
    (once,) = _each_once(same)
    assert "node0/gpu0" in once.group and "570 more" in once.group


def test_an_idle_cluster_under_kai_has_no_problems(on_call, sim):
    assert on_call.run(sim, "status", "--problems").returncode == 1  # nothing is installed
    node_service(on_call.cluster, sim)
    result = on_call.run(sim, "status", "--problems")
    assert result.returncode == 0
    assert "no GPU is shared now" in result.stdout
