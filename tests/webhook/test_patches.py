"""The webhook's pure functions, from pod to patch."""

import copy
import json
from fractions import Fraction

import jsonpatch
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mps_agent.k8s.pod import Pod
from mps_agent.model.errors import UsageError
from mps_agent.model.limits import Limits
from mps_agent.model.settings import WebhookSettings
from mps_agent.sources.kai.request import parse_request
from mps_agent.sources.kai.sharing import Entitlement, entitlement
from mps_agent.sources.kai.webhook import hami, reservation, stamp, tenant
from mps_agent.sources.kai.webhook.patch import PodPatch
from tests.testbed.cluster import reservation_pod, tenant_pod

SETTINGS = {"image": "agent:1", "pull_secrets": ["pull"]}
MEMORY, THREADS = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
T4 = msgspec.convert({"metadata": {"annotations": {"mps-agent.io/gpu-memory-mib": "15360"}}}, Pod)


def edited(pod, function=tenant.inject, *arguments, **settings):
    patch = PodPatch(pod)
    function(patch, *(arguments or [WebhookSettings(**SETTINGS, **settings)]))
    return jsonpatch.apply_patch(pod, json.dumps(patch.operations())), patch.warnings


def mps_pod(spec=None, **annotations):
    return tenant_pod(spec=spec, **{"mps": "true", "gpu_fraction": "0.5", **annotations})


def mounts(container):
    return {mount["mountPath"]: mount["name"] for mount in container.get("volumeMounts", [])}


@pytest.mark.parametrize(
    ("annotations", "expected"),
    [
        ({"gpu-fraction": "0.5"}, (7680, 50)),
        ({"gpu-fraction": ".5"}, (7680, 50)),
        ({"gpu-fraction": "5e-1"}, (7680, 50)),
        ({"gpu-fraction": "0.29"}, (4454, 29)),  # 28 in floating point
        ({"gpu-fraction": "0.001"}, (100, 1)),  # the least that holds a context
        ({"gpu-memory": "2000"}, (2000, 13)),
        ({"gpu-memory": "15360"}, (15360, 100)),
    ],
)
def test_shares(annotations, expected):
    assert parse_request(annotations).on(15360) == Limits(*expected)


@given(st.lists(st.integers(25, 999), min_size=1, max_size=20), st.integers(4000, 300_000))
def test_shares_that_fit_never_add_up_to_more_than_the_gpu(thousandths, total):
    while sum(thousandths) > 1000:
        thousandths.pop()
    shares = [
        parse_request({"gpu-fraction": f"0.{n:03}"}).on(total).memory_mib for n in thousandths
    ]
    assert sum(shares) <= total * Fraction(sum(thousandths), 1000) < sum(shares) + len(shares)


@pytest.mark.parametrize(
    ("pod", "cure"),
    [
        (tenant_pod(mps="true"), "needs a share"),
        (mps_pod(gpu_fraction="", gpu_memory=""), "needs a share"),
        (mps_pod(gpu_fraction_num_devices="2"), "Remove gpu-fraction-num-devices"),
        (mps_pod(gpu_memory="5"), "Keep one"),
        *[(mps_pod(gpu_fraction=f), "between 0 and 1") for f in ("1", "0", "NaN", "50%", "1/2")],
        *[(tenant_pod(mps="true", gpu_memory=m), "whole number") for m in ("4Gi", "0", "1.5")],
        (mps_pod(gpu_fraction_container_name="other"), "Name one of: main"),
        (mps_pod({"nodeName": "n"}), "cannot set nodeName"),
        (mps_pod(labels={"runai-gpu-group": "g"}), "Remove the label"),
        (mps_pod(labels={"runai-gpu-group/g": "g"}), "Remove the label"),
        (mps_pod({"nodeSelector": {"pool": "stable"}}), "only on nodes with pool=canary"),
        (mps_pod(**{"mps-agent.io/shared-shm": "yes"}), 'exactly "true"'),
    ],
)
def test_refusals_name_the_cure(pod, cure):
    with pytest.raises(UsageError, match=cure):
        edited(pod, node_selector={"pool": "canary"})


@pytest.mark.parametrize("value", ["True", "TRUE", "yes", "1", "true ", ""])
def test_a_misspelt_yes_is_not_a_silent_no(value):
    with pytest.raises(UsageError, match='exactly "true"'):
        tenant.wants_mps(PodPatch(mps_pod(mps=value)), required=False)


def test_what_the_pod_brought_is_replaced_with_a_warning():
    main = {
        "name": "main",
        "env": [{"name": MEMORY, "value": "0=99G"}, {"name": "KEEP"}, {"name": MEMORY}],
        "volumeMounts": [{"name": "own", "mountPath": "/tmp//nvidia-mps/"}],
    }
    nosy = {"name": "nosy", "volumeMounts": [{"name": "mps-agent", "mountPath": "/all"}]}
    pod = mps_pod({"containers": [main, nosy]}, **{"mps-agent.io/group": "x"})
    pod, warnings = edited(pod, shared_shm="false")
    main, nosy = pod["spec"]["containers"]
    assert ["valueFrom" in v for v in main["env"] if v["name"] == MEMORY] == [True]
    assert mounts(main) == dict.fromkeys(("/run/nvidia-mps", "/tmp/nvidia-mps"), "mps-agent")
    assert pod["metadata"]["annotations"]["mps-agent.io/replaced"] == MEMORY
    assert mounts(nosy) == {}
    assert {"name": "KEEP"} in main["env"]
    assert "mps-agent.io/group" not in pod["metadata"]["annotations"]
    assert len(warnings) == 4


EMPTY_DIR = {"emptyDir": {"medium": "Memory"}}
HOST_PATH = {"hostPath": {"path": "/dev/shm"}}


def shm_of(pod, container):
    """What a container has at /dev/shm: a volume's name, or what the CSI driver is asked for."""
    name = mounts(container).get("/dev/shm")
    volume = next((each for each in pod["spec"]["volumes"] if each["name"] == name), {})
    return volume["csi"]["volumeAttributes"]["directory"] if "csi" in volume else name


@pytest.mark.parametrize(
    ("setting", "asked", "own", "expected"),
    [
        ("auto", None, None, "shm-or/mps-agent-own-shm"),
        ("auto", None, EMPTY_DIR, "shm-or/own"),
        ("auto", None, HOST_PATH, "own"),
        ("auto", "false", None, None),
        ("auto", "true", HOST_PATH, "shm"),
        ("false", None, None, None),
        ("false", None, EMPTY_DIR, "own"),
        ("false", "true", None, "shm"),
        ("true", None, EMPTY_DIR, "shm"),
    ],
)
def test_shared_shm(setting, asked, own, expected):
    main = {"name": "main", "volumeMounts": [{"name": "own", "mountPath": "/dev/shm"}] * bool(own)}
    spec = {"containers": [main], "volumes": [{"name": "own", **(own or {})}]}
    annotations = {"mps-agent.io/shared-shm": asked} if asked else {}
    pod, warnings = edited(mps_pod(spec, **annotations), shared_shm=setting)
    assert shm_of(pod, pod["spec"]["containers"][0]) == expected
    assert bool(warnings) == (own == HOST_PATH and not asked)
    assert edited(pod, shared_shm=setting)[0] == pod


@pytest.mark.parametrize("has_own", [False, True])
def test_containers_that_had_one_shm_still_have_one(has_own):
    own = [{"name": "own", "mountPath": "/dev/shm"}]
    alike, other = (own, []) if has_own else ([], own)
    named = {"main": alike, "sidecar": alike, "other": other}
    containers = [{"name": name, "volumeMounts": list(each)} for name, each in named.items()]
    pod, _ = edited(mps_pod({"containers": containers, "volumes": [{"name": "own", **EMPTY_DIR}]}))
    main, sidecar, other = (shm_of(pod, each) for each in pod["spec"]["containers"])
    assert main == sidecar != other
    assert other == (None if has_own else "own")


def test_a_pod_in_the_nodes_ipc_namespace_keeps_the_nodes_shm():
    pod, warnings = edited(mps_pod({"hostIPC": True}))
    assert shm_of(pod, pod["spec"]["containers"][0]) is None
    assert "580" in warnings[0]


def test_the_thread_stamp_follows_the_pod():
    for thread_limit in (True, False):
        pod, _ = edited(mps_pod(), thread_limit=thread_limit)
        assert (THREADS in str(pod["spec"])) is thread_limit
        pod, _ = edited(pod, stamp.stamp, "g", T4)
        annotations = pod["metadata"]["annotations"]
        assert annotations["mps-agent.io/pinned-memory"] == "0=7680M"
        assert annotations.get("mps-agent.io/thread-percentage") == ("50" if thread_limit else None)
        for _ in ("as stamped", "without the thread stamp"):
            share = Limits(7680, 50 if thread_limit else None)
            assert entitlement(msgspec.convert(pod, Pod), "g", 15360) == Entitlement(
                True, share, 7680
            )
            annotations.pop("mps-agent.io/thread-percentage", None)


@pytest.mark.parametrize("fraction", ["1e-9", "0.005"])  # `0M` would even be no limit
def test_a_fraction_that_fits_no_context_gets_the_least_that_does(fraction):
    pod, _ = edited(edited(mps_pod(gpu_fraction=fraction))[0], stamp.stamp, "g", T4)
    assert pod["metadata"]["annotations"]["mps-agent.io/pinned-memory"] == "0=100M"


def test_a_size_that_fits_no_context_is_refused_at_creation():
    with pytest.raises(UsageError, match='counts MiB, so 4 GiB is "4096"'):
        edited(tenant_pod(mps="true", gpu_memory="4"))


@pytest.mark.parametrize("restated", ["before the label", "after it", "never"])
def test_a_fraction_gives_one_share_whenever_kai_restates_it(restated):
    """The GPU has 15360 MiB, of which a headroom leaves 14336."""
    in_mib = {"nvidia.com/container.main.gpu-memory.request": "7680Mi"}
    smaller = {"metadata": {"annotations": {"mps-agent.io/gpu-memory-mib": "14336"}}}
    pod, _ = edited(mps_pod())
    pod["metadata"]["annotations"] |= in_mib if restated == "before the label" else {}
    pod, _ = edited(pod, stamp.stamp, "g", msgspec.convert(smaller, Pod))
    pod["metadata"]["annotations"] |= in_mib if restated == "after it" else {}
    assert pod["metadata"]["annotations"]["mps-agent.io/pinned-memory"] == "0=7168M"
    granted = entitlement(msgspec.convert(pod, Pod), "g", 14336)
    assert granted == Entitlement(True, Limits(7168, 50), 7168)


def test_an_owners_own_size_beats_its_fraction_even_with_a_forged_mark():
    main = {"name": "main", "env": [{"name": "MPS_AGENT_ASKED_BY_FRACTION", "value": "true"}]}
    size = {"nvidia.com/container.main.gpu-memory.request": "1Gi"}
    pod, _ = edited(edited(mps_pod({"containers": [main]}, **size))[0], stamp.stamp, "g", T4)
    assert pod["metadata"]["annotations"]["mps-agent.io/pinned-memory"] == "0=1024M"


def test_a_reservation_becomes_an_mps_host():
    pod = reservation_pod("g")
    pod["spec"]["containers"][0] |= {"args": ["x"], "livenessProbe": {"exec": {}}}
    pod["spec"]["containers"][0]["resources"]["limits"] |= {"cpu": "50m", "memory": "100Mi"}
    pod, _ = edited(pod, reservation.host_mps)
    container = pod["spec"]["containers"][0]
    assert container["resources"] == {"limits": {"nvidia.com/gpu": "1"}}
    assert not {"args", "livenessProbe"} & container.keys()
    assert pod["spec"]["imagePullSecrets"] == [{"name": "pull"}]
    assert edited(pod, reservation.host_mps) == (pod, [])


NAMES = st.sampled_from(
    [MEMORY, THREADS, "MPS_AGENT_GROUP", "mps-agent", "a/b~c", "GPU_MEMORY_LIMIT"]
)
PATHS = st.sampled_from(["/run/nvidia-mps", "/tmp/nvidia-mps/log", "/dev/shm", "/tmp", "/data"])
NAMED = st.lists(st.fixed_dictionaries({"name": NAMES}, optional={"value": st.text(max_size=3)}))
MOUNTS = st.lists(st.fixed_dictionaries({"name": NAMES, "mountPath": PATHS}))
CONTAINER = st.fixed_dictionaries({}, optional={"env": st.none() | NAMED, "volumeMounts": MOUNTS})


@given(st.lists(CONTAINER, min_size=1, max_size=3), st.lists(CONTAINER, max_size=3), st.data())
def test_any_pod_is_wired_once_and_keeps_its_containers(containers, inits, data):
    everyone = [*containers, *inits]
    for index, container in enumerate(everyone):
        container["name"] = f"c{index}"
    target = data.draw(st.sampled_from(everyone))["name"]
    spec = {"containers": containers, "initContainers": inits or None, "volumes": data.draw(NAMED)}
    pod = copy.deepcopy(mps_pod(spec, gpu_fraction_container_name=target))
    shared_shm = data.draw(st.sampled_from(["auto", "true", "false"]))
    settings = {"shared_shm": shared_shm, "thread_limit": data.draw(st.booleans())}

    once, _ = edited(pod, **settings)
    assert edited(once, **settings)[0] == once
    after = once["spec"].get("initContainers", []) + once["spec"]["containers"]
    assert [each["name"] for each in after] == [each["name"] for each in inits + containers]
    assert (
        edited(once, stamp.stamp, "g", T4)[0]["metadata"]["annotations"]["mps-agent.io/group"]
        == "g"
    )


HAMI = "CUDA_DEVICE_MEMORY_LIMIT"
OPTIONAL = {"name": HAMI, "valueFrom": {"configMapKeyRef": {"name": "kai", "optional": True}}}


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ([], "4096m"),
        ([{"name": HAMI, "value": ""}], "4096m"),
        ([OPTIONAL], "4096m"),
        ([{"name": HAMI, "value": "1g"}, OPTIONAL], "1g"),
    ],
)
def test_hami_keeps_only_a_literal_value(own, expected):
    pod = tenant_pod(spec={"containers": [{"name": "main", "env": own}]}, gpu_memory="4096")
    once, warnings = edited(pod, hami.inject)
    found = sorted((v["name"], v["value"]) for v in once["spec"]["containers"][0]["env"])
    assert found == [(HAMI, expected), ("GPU_MEMORY_LIMIT", "4096m")]
    assert (bool(warnings), edited(once, hami.inject)[0]) == (expected == "1g", once)


def test_a_hami_fraction_is_closed_until_the_smallest_gpu_is_known():
    key = "mps-agent.io/hami-memory"
    pod, _ = edited(tenant_pod(gpu_fraction="0.5", **{key: "99g"}), hami.inject)
    assert pod["metadata"]["annotations"][key] == "1m"
    assert edited(pod, hami.stamp, [40960, 15360])[0]["metadata"]["annotations"][key] == "7680m"
    with pytest.raises(UsageError, match="Remove nodeName"):
        edited(tenant_pod(spec={"nodeName": "node1"}, gpu_fraction="0.5"), hami.inject)


@given(CONTAINER, st.sampled_from([{"gpu_memory": "900"}, {"gpu_fraction": ".5"}]), st.data())
def test_reservation_and_hami_patches_are_idempotent_on_any_pod(container, share, data):
    spec = {"containers": [container | {"name": "main"}], "volumes": data.draw(NAMED)}
    for function in (hami.inject, reservation.host_mps):
        once, _ = edited(tenant_pod(spec=copy.deepcopy(spec), **share), function)
        assert once["spec"]["containers"][0]["env"]
        assert edited(once, function)[0] == once
