"""The DaemonSets of the device plugin and the DRA driver, by platform and by pool."""

import itertools
import json

import msgspec
import pytest

from mps_agent.k8s.pod import Pod
from mps_agent.model.enforcement import DEFAULT_ACTIONS
from mps_agent.tools.cluster.install import POOL, REVISION, ControllerRevision, Install
from tests.testbed.parts import REPO
from tests.testbed.webhook import one, pod_template, render

pytestmark = pytest.mark.slow

BOTH = "kai.enabled=false", "devicePlugin.enabled=true", "dra.enabled=true"
LIST = "/var/run/nvidia-container-devices"
# Each one's strategy, runtime class, and directories of the node beyond the usual.
PLATFORMS = {
    "toolkit": ("envvar", "nvidia", {}),
    "cdi": ("cdi", "nvidia", {"/etc/cdi": "/etc/cdi", "/var/run/cdi": "/var/run/cdi"}),
    "gpu-operator": ("runtime-cdi", "nvidia", {}),
    "bottlerocket": ("volume-mounts", None, {f"{LIST}/all": "/dev/null"}),
    "gke": ("device-nodes", None, {"/usr/local/nvidia": "/home/kubernetes/bin/nvidia"}),
}
POOLS = [
    {"name": "big", "nodeSelector": {"gpu": "h100", "team": "a"}, "unit": "memory"},
    {"name": "rest", "nodeSelector": {"gpu": "h100"}, "slices": 20, "byModel": False},
]


def variables(spec):
    return {each["name"]: each.get("value") for each in spec["containers"][0]["env"]}


def mounts(spec):
    sources = {each["name"]: each["hostPath"]["path"] for each in spec["volumes"]}
    found = {m["mountPath"]: sources[m["name"]] for m in spec["containers"][0]["volumeMounts"]}
    return {at: source for at, source in found.items() if "kubelet" not in at and "mps" not in at}


@pytest.mark.parametrize("file", sorted(REPO.glob("examples/platforms/*")), ids=lambda f: f.stem)
def test_a_platforms_values(file):
    strategy, runtime, paths = PLATFORMS[file.stem]
    objects = render(*BOTH, values=file)
    for component, own in (("device-plugin", {}), ("dra", {"/var/run/cdi": "/var/run/cdi"})):
        spec = pod_template(objects, component)["spec"]
        env = variables(spec)
        assert env["MPS_AGENT_DEVICE_LIST_STRATEGY"] == strategy
        assert env["NVIDIA_VISIBLE_DEVICES"] == (LIST if strategy == "volume-mounts" else "all")
        assert (spec.get("runtimeClassName"), mounts(spec)) == (runtime, paths | own)
        assert ("privileged" in spec["containers"][0]["securityContext"]) == (file.stem == "gke")


def test_the_dra_driver_writes_to_the_directory_that_it_may():
    objects = render(*BOTH, "dra.cdiDirs={/var/run/cdi,/opt/cdi}")
    spec = pod_template(objects, "dra")["spec"]
    assert variables(spec)["MPS_AGENT_CDI_DIR"] == "/opt/cdi /var/run/cdi"
    read_only = {m["mountPath"]: "readOnly" in m for m in spec["containers"][0]["volumeMounts"]}
    assert (read_only["/opt/cdi"], read_only["/var/run/cdi"]) == (True, False)


def test_yielding_to_driver_upgrades():
    objects = render(*BOTH, "dra.yieldToDriverUpgrades=true,nodeSelector.a=b")
    selector = pod_template(objects, "dra")["spec"]["nodeSelector"]
    assert selector == {
        "a": "b",
        "kubernetes.io/os": "linux",
        "nvidia.com/gpu.deploy.client": "true",
    }


@pytest.fixture
def with_plugin(tmp_path):
    def rendered(check=True, **plugin):
        (file := tmp_path / "values.json").write_text(json.dumps({"devicePlugin": plugin}))
        return render(*BOTH[:2], "networkPolicy.enabled=true", values=file, check=check)

    return rendered


def daemon_sets(objects):
    found = (o for o in objects if o["kind"] == "DaemonSet" and "plugin" in o["metadata"]["name"])
    return {each["spec"]["selector"]["matchLabels"].get(POOL): each for each in found}


def runs_on(spec, labels):
    labels = {"kubernetes.io/os": "linux"} | labels

    def holds(rule):
        if rule["operator"] == "DoesNotExist":
            return rule["key"] not in labels
        return (labels.get(rule["key"]) in rule["values"]) == (rule["operator"] == "In")

    if "affinity" not in spec:
        return spec["nodeSelector"].items() <= labels.items()
    affinity = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    terms = (all(map(holds, term["matchExpressions"])) for term in affinity["nodeSelectorTerms"])
    return spec.get("nodeSelector", {}).items() <= labels.items() and any(terms)


CONTROL_PLANE = {"node-role.kubernetes.io/control-plane": ""}
NODES = {
    "plain": {},
    "labelled": {"pool": "a"},
    "other": {"pool": "b"},
    "windows": {"pool": "a", "kubernetes.io/os": "windows"},
    "control plane": CONTROL_PLANE,
    "all in one": CONTROL_PLANE | {"nvidia.com/gpu.present": "true"},
}
DRA = "kai.enabled=false,dra.enabled=true"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("kai.enabled=true", {"plain", "labelled", "other", "all in one"}),
        ("nodeSelector.pool=a", {"labelled"}),
        (DRA, NODES.keys() - {"windows"}),  # the control plane's taint is not tolerated
        (f"{DRA},dra.nodeSelector.pool=a", {"labelled"}),
        (
            f"{DRA},dra.nodeSelector.pool=a,dra.pools[0].name=b,dra.pools[0].nodeSelector.pool=b",
            {"labelled", "other"},
        ),
    ],
)
def test_our_pods_run_only_where_a_mode_does(settings, expected):
    def nodes_of(specs):
        return {name for name, labels in NODES.items() for s in specs if runs_on(s, labels)}

    objects = render(settings)
    service = pod_template(objects, "node")["spec"]
    specs = [each["spec"]["template"]["spec"] for each in objects if each["kind"] == "DaemonSet"]
    assert nodes_of([service]) == nodes_of(specs) == expected
    if agents := [each for each in specs if each != service]:
        assert nodes_of(agents) == expected
        assert service["tolerations"] == agents[0]["tolerations"]


def test_only_a_shared_shm_needs_more_rights():
    def spec(*settings):
        return str(pod_template(render(DRA, *settings), "dra"))

    for right in ("privileged", "SYS_ADMIN", "SETPCAP", "Unconfined"):
        assert right in spec()
        assert right not in spec("tenants.sharedShm=false")


def test_a_node_belongs_to_the_first_pool_that_selects_it(with_plugin):
    terms = [{"matchExpressions": [{"key": "zone", "operator": "In", "values": [z]}]} for z in "xy"]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    sets = daemon_sets(with_plugin(pools=POOLS, affinity={"nodeAffinity": required}))
    for gpu, team, zone in itertools.product(("h100", "t4", None), ("a", "b", None), "xyz"):
        labels = {"gpu": gpu, "team": team, "zone": zone}
        wanted = None if gpu != "h100" else "big" if team == "a" else "rest"
        found = [p for p, each in sets.items() if runs_on(each["spec"]["template"]["spec"], labels)]
        assert found == ([] if zone == "z" else [wanted]), labels


def test_a_pool_replaces_values_and_the_first_daemon_set_stays(with_plugin):
    metrics = {"env": {"MPS_AGENT_METRICS_PORT": 9453}}
    objects = with_plugin(pools=[POOLS[0] | metrics, POOLS[1]], byModel=True, slices=4)
    sets = daemon_sets(objects)
    args = {p: s["spec"]["template"]["spec"]["containers"][0]["args"] for p, s in sets.items()}
    assert args == {
        "big": ["--vgpu-memory", "--chunk=1Gi", "--by-model"],
        "rest": ["--vgpu=20"],
        None: ["--vgpu=4", "--by-model"],
    }
    alone = daemon_sets(with_plugin())[None]
    assert sets[None]["metadata"] == alone["metadata"]
    assert sets[None]["spec"]["selector"] == alone["spec"]["selector"]
    assert sets["big"]["metadata"]["name"] == "mps-agent-device-plugin-big"
    assert "9453" in str(one(objects, "NetworkPolicy", "device-plugin")["spec"]["ingress"])


def test_a_pod_is_outdated_only_by_its_own_pool(with_plugin):
    def made_from(template, checksum, kind, **more):
        metadata = {"labels": template["metadata"]["labels"] | {REVISION: checksum}}
        return msgspec.convert({"metadata": metadata, **more}, kind)

    templates = [
        each["spec"]["template"] for each in daemon_sets(with_plugin(pools=POOLS)).values()
    ]
    pods = [made_from(each, f"first-{n}", Pod) for n, each in enumerate(templates)]
    revisions = [
        made_from(t, f"first-{n}", ControllerRevision, revision=1) for n, t in enumerate(templates)
    ]
    revisions.append(made_from(templates[1], "second", ControllerRevision, revision=2))
    install = Install(pods, revisions)
    assert [install.outdated(pod) for pod in pods] == [None, "settings", None]


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"pools": [POOLS[0], POOLS[1] | {"name": "big"}]}, "are named big"),
        ({"pools": [POOLS[0], POOLS[0] | {"name": "twin"}]}, "would get no node"),
        ({"pools": [{"name": "all", "nodeSelector": {}}]}, "nodeSelector"),
        ({"pools": [POOLS[0] | {"slices": 49}]}, "slices"),
        ({"pools": [POOLS[0] | {"slice": 4}]}, "slice"),
        ({"pools": [POOLS[0] | {"resourceName": "a.b/c"}], "byModel": True}, "pools[big].byModel"),
        ({"podLabels": {POOL: "big"}}, f"cannot set {POOL}"),
        ({"deviceListStrategy": "device-nodes"}, "Name its directory in driverDir"),
        ({"deviceListStrategy": "cdi-cri"}, "deviceListStrategy"),
    ],
)
def test_values_that_cannot_work_are_refused(with_plugin, values, said):
    assert said in with_plugin(check=False, **values)


def test_wedge_recovery_and_the_thread_limit_can_be_turned_off_in_every_mode():
    for settings, is_off in (
        ((), False),
        (("wedgeRecovery=false", "tenants.threadLimit=false"), True),
    ):
        objects = render(*BOTH[1:], *settings)
        for component in ("device-plugin", "dra", "webhook"):
            text = json.dumps(pod_template(objects, component))
            assert ("WEDGE_RECOVERY" in text, "--no-thread-limit" in text) == (is_off, is_off)


def test_pools_with_the_same_labels_grow_linearly_and_others_are_refused(tmp_path):
    def dra(selectors, check=True):
        pools = [
            {"name": f"p{n}", "nodeSelector": s, "mig": not n} for n, s in enumerate(selectors)
        ]
        (file := tmp_path / "values.json").write_text(json.dumps({"dra": {"pools": pools}}))
        return render(DRA, "tenants.sharedShm=false", values=file, check=check)

    selectors = [{"gpu": f"g{n // 3}", "team": f"t{n % 5}"} for n in range(12)]
    found = [
        o for o in dra(selectors) if o["kind"] == "DaemonSet" and "dra" in o["metadata"]["name"]
    ]
    specs = [each["spec"]["template"]["spec"] for each in found]
    assert max(len(json.dumps(each)) for each in found) < 6000
    assert [n for n, each in enumerate(specs) if "SYS_ADMIN" in str(each)] == [0]
    assert {"name": "MPS_AGENT_MIG", "value": "true"} in specs[0]["containers"][0]["env"]
    for gpu, team in itertools.product(("g0", "g1", "g3", "g9", None), ("t0", "t3", "t4", None)):
        labels = {"gpu": gpu, "team": team}
        wanted = selectors.index(labels) if labels in selectors else 12
        assert [n for n, spec in enumerate(specs) if runs_on(spec, labels)] == [wanted]
    disjoint = [{f"a{n}": "x", f"b{n}": "x"} for n in range(12)]
    assert "the same label keys" in dra(disjoint, check=False)
    assert "dra.pools[p1] would get no node" in dra([{"a": "x"}, {"a": "x", "b": "y"}], check=False)


def test_eviction_can_be_chosen_for_each_kind():
    objects = render(*BOTH[1:], "enforcement.onViolation.over_share=evict")
    for component in ("device-plugin", "dra", "webhook"):
        kinds = "no_reservation=evict,not_a_tenant=evict,outside_mps=report,over_share=evict"
        assert kinds in str(pod_template(objects, component))
    assert "pods/eviction" in str(one(objects, "ClusterRole", "-dra"))
    none = (f"enforcement.onViolation.{kind}=report" for kind in DEFAULT_ACTIONS)
    assert "pods/eviction" not in str(one(render(*BOTH, *none), "ClusterRole", "-dra"))
    assert "one of 'over_share'" in render("enforcement.onViolation.client_cap=evict", check=False)
