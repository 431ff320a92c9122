"""The webhook behind a real API server, under the chart's own configuration and permissions."""

from functools import partial

import pytest

from tests.testbed.cluster import KAI, free_port, reservation_pod, tenant_pod
from tests.testbed.kai import bind_request, define_bind_requests
from tests.testbed.waiting import eventually
from tests.testbed.webhook import Webhook, by_url, one, render, review
from tests.webhook.pods import (
    CHART_SETTINGS,
    FORGED,
    LABEL,
    dry_run,
    kai_pod,
    mps_pod,
    refusal,
    reserved,
    stamps,
)


def test_a_reservation_in_the_pool_becomes_ours(api):
    spec = api.create(reservation_pod("g"))["spec"]
    assert (spec["hostPID"], spec["priority"], spec["terminationGracePeriodSeconds"]) == (
        True,
        2000001000,  # system-node-critical
        300,
    )
    assert spec["containers"][0]["command"] == ["mps-agent", "reserve"]
    only_the_gpu = {"nvidia.com/gpu": "1"}
    assert spec["containers"][0]["resources"] == {"requests": only_the_gpu, "limits": only_the_gpu}
    assert (spec["securityContext"]["runAsUser"], api.warnings) == (0, [])
    assert "hostPID" not in api.create(reservation_pod("g", node="node2"))["spec"]


def test_the_binders_label_brings_the_stamps_and_a_retry_renews_them(api):
    pod = api.create(mps_pod())
    assert (pod["spec"]["nodeSelector"], api.warnings) == ({"pool": "canary"}, [])
    for group in (reserved(api), reserved(api)):
        assert (
            api.patch(pod, labels={LABEL: group})["metadata"]["annotations"].items()
            >= {
                "mps-agent.io/group": group,
                "mps-agent.io/pinned-memory": "0=7680M",
                "mps-agent.io/thread-percentage": "50",
            }.items()
        )
        api.patch(pod, labels={LABEL: None})


def test_beside_kais_webhook_an_init_container_keeps_its_position(api):
    inits = [{"name": name, "image": "x"} for name in ("fetch", "warm")]
    pod = api.create(mps_pod(spec={"initContainers": inits}, gpu_fraction_container_name="warm"))
    assert [c["name"] for c in pod["spec"]["initContainers"]] == ["fetch", "warm"]
    assert "shared-gpu-i1" in str(pod["spec"]["initContainers"][1])
    assert api.warnings == []


def test_the_stamp_raises_a_share_of_threads_to_two_sms(api):
    group = reserved(api, **{"gpu-sms": "10"})
    pod = api.patch(api.create(mps_pod(gpu_fraction="0.1")), labels={LABEL: group})
    assert stamps(pod) == [group, "0=1536M", "20", None]


def test_a_down_group_is_admitted_and_says_so(api):
    pod = api.create(mps_pod())
    api.patch(pod, labels={LABEL: reserved(api, "down")})
    assert "no driver" in eventually(lambda: api.events(pod, "MpsDown"))[0]


@pytest.mark.parametrize("cause", ["does not run mps-agent", "has ended (Evicted)", "not wired"])
def test_what_can_never_work_is_refused_with_one_event(installed, api, cause):
    pod = installed.early if cause == "not wired" else api.create(mps_pod())
    group = reserved(api, node="node2" if cause == "does not run mps-agent" else "node1")
    if "has ended" in cause:
        failed = {"status": {"phase": "Failed", "reason": "Evicted"}}
        api.call("PATCH", f"{api.path(reservation_of(api, group))}/status", failed)
    for _ in range(5):
        assert cause in refusal(api.patch, pod, labels={LABEL: group})
    assert [cause in m for m in eventually(lambda: api.events(pod, "MpsRefused"))] == [True]


def reservation_of(api, group):
    return api.call("GET", f"/api/v1/namespaces/{KAI}/pods?labelSelector={LABEL}={group}")["items"][
        0
    ]


def test_only_a_pod_that_kai_has_sent_there_gets_a_gpu_closed(installed, api):
    def is_asked():
        annotations = reservation_of(api, group)["metadata"].get("annotations", {})
        return "close.mps-agent.io/refused" in annotations

    define_bind_requests(api)
    group, pod = reserved(api, node="node2"), api.create(mps_pod())
    assert "does not run" in refusal(api.patch, pod, labels={LABEL: group})
    with bind_request(api, pod, "another"):
        assert "does not run" in refusal(api.patch, pod, labels={LABEL: group})
    with bind_request(api, plain := api.create(tenant_pod(gpu_fraction="0.5")), group):
        forged = pod | {"metadata": pod["metadata"] | {"name": plain["metadata"]["name"]}}
        labelled = forged | {"metadata": forged["metadata"] | {"labels": {LABEL: group}}}
        assert (
            "does not run"
            in installed.webhook.request("POST", "/mutate", review(labelled, forged))[1]
        )
    assert not is_asked()
    with bind_request(api, pod, group):
        assert "does not run" in refusal(api.patch, pod, labels={LABEL: group})
    assert is_asked()


@pytest.mark.parametrize(
    ("asked", "given", "each"),
    [
        ({"gpu_memory": "20000"}, "0=15360M", None),
        ({"gpu_fraction": "0.00001"}, "0=100M", None),
        ({"gpu_fraction": "0.01", "mps-agent.io/processes": "4"}, "0=400M", "0=100M"),
    ],
)
def test_a_size_that_this_gpu_cannot_give_becomes_the_nearest(api, asked, given, each):
    pod = api.patch(api.create(tenant_pod(mps="true", **asked)), labels={LABEL: reserved(api)})
    assert stamps(pod)[1] == given
    assert pod["metadata"]["annotations"].get("mps-agent.io/process-pinned-memory") == each
    assert f"gets {given[2:-1]} MiB" in eventually(lambda: api.events(pod, "MpsShareResized"))[0]


def test_a_misspelt_option_gets_a_warning(api):
    api.create(mps_pod(**{"mps-agent.io/proceses": "4"}))
    assert "closest option is mps-agent.io/processes" in api.warnings[0]


def test_a_namespace_can_require_mps(api):
    api.namespace("strict", **{"mps-agent.io/mps": "required"})
    api.account("strict")
    eventually(lambda: "'csi'" in str(dry_run(api, tenant_pod("strict", gpu_memory="900"))))
    pod = api.create(tenant_pod("strict", gpu_memory="900", mps="false"))
    assert pod["metadata"]["annotations"]["mps"] == "true"
    assert "requires MPS" in api.warnings[0]
    assert "'csi'" not in str(api.create(tenant_pod("strict")))
    assert 'exactly "true"' in refusal(api.create, mps_pod(mps="True"))


def test_a_bound_pod_and_a_reservations_image_are_frozen(api):
    pod = api.create(mps_pod())
    api.patch(pod, labels={LABEL: reserved(api)})
    assert "cannot change" in refusal(api.patch, pod, annotations={"mps-agent.io/group": "other"})
    api.bind(pod)
    for key in ("mps", "gpu-fraction", "mps-agent.io/pinned-memory"):
        assert f"{key} cannot change" in refusal(api.patch, pod, annotations={key: None})
    assert "group label" in refusal(api.patch, pod, labels={LABEL: None})
    debug = {"name": "d", "image": "x", "volumeMounts": [{"name": "mps-agent", "mountPath": "/x"}]}
    body = {"spec": {"ephemeralContainers": [debug]}}
    assert "other pods' groups" in refusal(
        api.call, "PATCH", f"{api.path(pod)}/ephemeralcontainers", body
    )

    patch = [{"op": "replace", "path": "/spec/containers/0/image", "value": "other"}]
    path = api.path(api.create(reservation_pod("g")))
    assert "image cannot change" in refusal(api.call, "PATCH", path, patch, "json-patch+json")
    assert refusal(api.call, "PATCH", api.path(pod), patch, "json-patch+json") == ""


def test_stamps_come_only_from_the_webhook(api):
    group, pod = reserved(api), api.create(mps_pod(gpu_fraction="0.25"))
    # Before any group, under each kind of label, and in the write that adds a second one.
    for labels in ({}, {f"{LABEL}/x": group}, {LABEL: group}):
        if labels:
            written = api.patch(pod, labels=labels, annotations=FORGED)
            assert stamps(written) == [group, "0=3840M", "25", None]
        for key, text in FORGED.items():
            assert "only mps-agent writes" in refusal(api.patch, pod, annotations={key: text})
        for change in ({"gpu-fraction": "0.9"}, {"mps": None}, {"gpu-memory": ""}):
            assert "limits follow from it" in refusal(api.patch, pod, annotations=change)
    removal = {"mps-agent.io/thread-percentage": None}
    assert "only mps-agent writes" in refusal(api.patch, pod, annotations=removal)
    assert "has one GPU" in refusal(api.patch, pod, labels={f"{LABEL}/y": reserved(api)})
    api.bind(pod)
    assert "group label" in refusal(api.patch, pod, labels={f"{LABEL}/x": None})


def test_a_pod_without_mps_gets_no_stamps_and_a_bound_one_no_group(api):
    labels = {LABEL: reserved(api)}
    placed = tenant_pod(spec={"nodeName": "node1"}, labels=labels, gpu_memory="900", **FORGED)
    assert stamps(api.create(placed)) == [None] * 4
    plain = api.create(tenant_pod(gpu_memory="900"))
    assert "only mps-agent writes" in refusal(api.patch, plain, annotations=FORGED)
    assert stamps(api.patch(plain, labels=labels, annotations=FORGED)) == [None] * 4
    assert api.patch(plain, annotations={"gpu-memory": "8"})  # its request is not our business

    api.bind(stray := api.create(mps_pod()))
    for key in (LABEL, f"{LABEL}/x"):
        assert "group label" in refusal(api.patch, stray, labels={key: labels[LABEL]})


def test_where_the_webhook_is_excluded_no_pod_is_created_with_stamps(installed, api):
    configuration = one(render(*CHART_SETTINGS), "MutatingWebhookConfiguration")
    api.kubectl("delete", "mutatingwebhookconfiguration", configuration["metadata"]["name"])
    try:
        for key in list(FORGED)[:3]:
            pod = tenant_pod(**{key: FORGED[key]})
            assert f"cannot have the annotation {key}" in eventually(
                partial(refusal, dry_run, api, pod)
            )
        assert dry_run(api, tenant_pod())
    finally:
        installed.point_at(installed.webhook.port)


def test_with_the_webhook_down_only_mps_pods_wait(installed, api):
    group, waiting, running = reserved(api), api.create(mps_pod()), api.create(mps_pod())
    api.patch(running, labels={LABEL: group})
    api.bind(running)
    installed.point_at(free_port())
    try:
        assert "failed calling webhook" in refusal(api.create, mps_pod())
        assert "failed calling webhook" in refusal(api.patch, waiting, labels={LABEL: group})
        assert "hostPID" not in api.create(reservation_pod("g"))["spec"]
        api.create(kai_pod("request", MPS="true"))
        assert "has no effect" in api.warnings[0]
        plain = api.create(tenant_pod(gpu_fraction="0.5"))
        api.patch(plain, labels={LABEL: group})
        api.bind(plain)
        for pod in (waiting, running, plain, api.create(tenant_pod())):
            assert api.patch(pod, labels={"a": "b"})["metadata"]["labels"]["a"] == "b"
            api.delete(pod)
    finally:
        installed.point_at(installed.webhook.port)


def test_hami_never_binds_a_pod_whose_limit_is_unknown(installed, api, sim):
    key, objects = "mps-agent.io/hami-memory", render(*CHART_SETTINGS, "hami.enabled=true")
    webhook = Webhook(sim, api, objects)
    configuration = one(objects, "MutatingWebhookConfiguration")
    assert configuration["metadata"]["name"] < "kai-resource-isolator"
    api.apply(by_url(configuration, webhook.port, webhook.cert))
    try:
        eventually(lambda: key in str(dry_run(api, tenant_pod(gpu_fraction="0.5"))))
        pod, labels = (
            api.create(tenant_pod(gpu_fraction="0.5")),
            {LABEL: reserved(api, node="node2")},
        )
        assert "memory is unknown" in refusal(api.patch, pod, labels=labels)
        assert "nvidia.com/gpu.memory" in eventually(lambda: api.events(pod, "MpsRefused"))[0]
        api.kubectl("label", "node", "node2", "nvidia.com/gpu.memory=23028")
        assert "cannot change" in refusal(api.patch, pod, annotations={key: None})
        for label, forged in ((LABEL, None), (f"{LABEL}/x", "99g")):
            written = api.patch(pod, labels={label: labels[LABEL]}, annotations={key: forged})
            assert written["metadata"]["annotations"][key] == "11514m"
        assert "'1907m'" in str(dry_run(api, kai_pod("limit-only-two-gpus"))["spec"])
        burst = api.patch(api.create(kai_pod("fraction-and-portion-limit")), labels=labels)
        assert burst["metadata"]["annotations"][key] == "17271m"
        api.apply(one(objects, "ValidatingAdmissionPolicy", "mps-agent"))
        fixed, change = api.create(tenant_pod(gpu_memory="9000")), {"gpu-memory": "9"}
        path = f"{api.path(fixed)}?dryRun=All"
        eventually(lambda: refusal(api.call, "PATCH", path, {"metadata": {"annotations": change}}))
        assert "cannot change" in refusal(api.patch, pod, annotations={key: None})
    finally:
        api.apply(one(installed.objects, "ValidatingAdmissionPolicy", "mps-agent"))
        installed.point_at(installed.webhook.port)
        eventually(lambda: refusal(dry_run, api, tenant_pod(gpu_fraction="nonsense")) == "")
