"""Each way in which a pod can ask KAI for a share, and the near misses, at admission."""

import contextlib
import copy

import pytest

from tests.testbed.cluster import KAI, tenant_pod
from tests.testbed.rig import SIMULATED, Rig
from tests.testbed.shared_gpu import Shared
from tests.testbed.waiting import eventually
from tests.testbed.webhook import Webhook, by_url, one, render
from tests.webhook.pods import (
    CHART_SETTINGS,
    LABEL,
    LIMIT,
    PORTION,
    REQUEST,
    dry_run,
    kai_pod,
    mps_pod,
    refusal,
    reserved,
    stamps,
)


@pytest.fixture(scope="module")
def requiring(installed):
    api = installed.api
    api.namespace("requiring", **{"mps-agent.io/mps": "required"})
    api.account("requiring")
    eventually(lambda: "'csi'" in str(dry_run(api, kai_pod("fraction", "requiring"))))
    return "requiring"


@pytest.fixture(scope="module")
def owner(installed):
    """The cluster, for a user who may edit pods but not bind them."""
    api = installed.api
    api.account("default", "owner")
    api.kubectl("create", "role", "owner", "--verb=get,patch,update", "--resource=pods")
    api.kubectl("create", "rolebinding", "owner", "--role=owner", "--serviceaccount=default:owner")
    user = copy.copy(api)
    user.headers = {"Authorization": f"Bearer {api.token('owner', 'default')}"}
    eventually(lambda: not refusal(user.get, installed.early))
    return user


@pytest.mark.parametrize(
    ("name", "container", "memory", "threads"),
    [
        ("fraction", "main", 3840, 25),
        ("memory-mib", "main", 4096, 26),
        ("request", "worker", 6144, 40),
        ("request-and-limit", "main", 7680, 20),
        ("fraction-and-portion-limit", "main", 11520, 25),
    ],
)
def test_each_of_kais_forms_is_limited(api, requiring, name, container, memory, threads):
    group = reserved(api)
    for asked in (kai_pod(name, mps="true"), kai_pod(name, requiring)):
        pod = api.create(asked)
        assert api.warnings == []
        assert [c["name"] for c in pod["spec"]["containers"] if "env" in c] == [container]
        assert pod["metadata"]["annotations"]["kai-resource-isolator.io/inject"] == "false"
        stamped = api.patch(pod, labels={LABEL: group})
        assert stamps(stamped) == [group, f"0={memory}M", str(threads), None]


def test_what_cannot_be_limited_does_not_pass_a_required_namespace(api, requiring):
    assert "on 2 GPUs" in refusal(api.create, kai_pod("limit-only-two-gpus", requiring))
    for key in ("nvidia.com/container.main.new", "kai.scheduler/container.a.b", "gpu-memory.new"):
        assert "does not know" in refusal(api.create, tenant_pod(requiring, **{key: "1"}))
        pod = api.create(tenant_pod(requiring, gpu_memory="900", **{key: "1"}))
        assert "'csi'" in str(pod)
        assert key in api.warnings[0]
    mode = {"nvidia.com/container.main.gpu-compute.mode": "sm-sharing"}
    assert "'csi'" not in str(api.create(tenant_pod(requiring, **mode)))


def test_the_new_forms_are_frozen_but_kai_may_restate_them(api, owner):
    def frozen(user, pod, change):
        return "limits follow from it" in refusal(user.patch, pod, annotations=change)

    burst = api.create(kai_pod("request-and-limit", mps="true"))
    for change in ({REQUEST: "4Gi"}, {LIMIT: None}, {PORTION: "0.9"}, {"gpu-memory.limit": "9Gi"}):
        assert frozen(owner, burst, change) and frozen(api, burst, change)

    short = api.create(tenant_pod(mps="true", gpu_memory="4096", **{"gpu-memory.limit": "6Gi"}))
    for change in ({REQUEST: "5Gi"}, {REQUEST: "x"}, {REQUEST.replace("main", "other"): "4Gi"}):
        assert frozen(owner, short, change)
    owner.patch(short, annotations={REQUEST: "4Gi", LIMIT: "6144Mi"})
    assert stamps(api.patch(short, labels={LABEL: reserved(api)}))[1:3] == ["0=6144M", "26"]

    fraction = api.create(mps_pod(**{"gpu-fraction.limit": "0.75"}))
    owner.patch(fraction, annotations={PORTION: "0.75"})
    api.patch(fraction, labels={LABEL: reserved(api)})
    binders = {REQUEST: "7680Mi", LIMIT: "11520Mi", "nvidia.com/container.main.gpus.devices": "x"}
    assert frozen(owner, fraction, binders)
    api.patch(fraction, annotations=binders)
    api.bind(fraction)
    assert frozen(api, fraction, {REQUEST: "15Gi"})


@pytest.mark.parametrize(
    ("pod", "said"),
    [
        (mps_pod(spec={"schedulerName": "default-scheduler"}), "Set schedulerName"),
        (tenant_pod(gpu_fraction="0.5", MPS="true"), "annotation about MPS has no effect"),
        (tenant_pod(labels={"mps": "true"}), "label about MPS has no effect"),
        (tenant_pod(labels={"mps": "yes"}, **{REQUEST: "1Gi"}), "label about MPS has no effect"),
        (tenant_pod(labels={"mps": "an-unrelated-app"}), None),
        (mps_pod(labels={"mps": "true"}), None),
    ],
)
def test_a_near_miss_is_admitted_with_a_warning(api, pod, said):
    metadata = {key: pod["metadata"][key] for key in ("labels", "annotations")}
    job = {"template": {"metadata": metadata, "spec": pod["spec"] | {"restartPolicy": "Never"}}}
    cron = {"schedule": "@daily", "jobTemplate": {"spec": job}}
    for path, body in (
        ("/api/v1/namespaces/default/pods", pod),
        ("/apis/batch/v1/namespaces/default/jobs", {"metadata": {"name": "j"}, "spec": job}),
        ("/apis/batch/v1/namespaces/default/cronjobs", {"metadata": {"name": "c"}, "spec": cron}),
    ):
        api.call("POST", f"{path}?dryRun=All", body)
        assert [said in warning for warning in api.warnings] == ([True] if said else [])


def test_mps_on_a_workload_itself_gets_a_warning(api):
    template = {"metadata": {"labels": {"a": "b"}, "annotations": {"gpu-memory": "900"}}}
    spec = {
        "selector": {"matchLabels": {"a": "b"}},
        "template": template | {"spec": tenant_pod()["spec"]},
    }
    deployment = {"metadata": {"name": "d", "annotations": {"mps": "true"}}, "spec": spec}
    api.call("POST", "/apis/apps/v1/namespaces/default/deployments?dryRun=All", deployment)
    assert ["Move it to the pod template" in warning for warning in api.warnings] == [True]


@pytest.fixture(scope="module")
def factor_two(installed):
    """A webhook whose thread factor is 2, which the caller puts in the usual one's place."""
    with contextlib.closing(Rig(SIMULATED)) as rig:
        rig.env["MPS_AGENT_THREAD_FACTOR"] = "2"
        yield Webhook(rig, installed.api, installed.objects)


@pytest.mark.parametrize(("own_factor", "threads"), [("1.5", 30), ("3", 40)])
def test_a_burst_pod_passes_the_gate_of_any_reservation(
    installed, api, rig, factor_two, own_factor, threads
):
    group = Shared(rig, api, api.token(KAI), env={"MPS_AGENT_THREAD_FACTOR": own_factor})
    api.annotated(group.pod, "ready")
    pod = api.create(
        kai_pod("request-and-limit", mps="true", **{"mps-agent.io/thread-factor": "9"})
    )
    labelling = {"metadata": {"labels": {LABEL: group.name}}}
    configuration = one(render(*CHART_SETTINGS), "MutatingWebhookConfiguration")
    api.apply(by_url(configuration, factor_two.port, factor_two.cert))

    def would_get():
        return stamps(api.call("PATCH", f"{api.path(pod)}?dryRun=All", labelling))[2]

    try:
        eventually(lambda: would_get() != "20")
        _, memory, stamped_threads, _ = stamps(api.call("PATCH", api.path(pod), labelling))
    finally:
        installed.point_at(installed.webhook.port)
        probe = api.create(kai_pod("request-and-limit", mps="true"))
        path = f"{api.path(probe)}?dryRun=All"
        eventually(lambda: stamps(api.call("PATCH", path, labelling))[2] == "20")
    assert (memory, stamped_threads) == ("0=7680M", str(threads))
    api.bind(pod)
    group.ceiling(7680, threads)
    eventually(lambda: not rig.gate(7680, threads, group.name))
    if own_factor == "1.5":
        assert "is 1.5" in eventually(lambda: api.events(pod, "MpsOldThreadFactor"))[0]
