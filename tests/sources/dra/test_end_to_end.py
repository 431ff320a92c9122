"""DRA under the real scheduler, kubelet and containerd, with NVIDIA's daemon."""

import json

import pytest
import yaml

from tests.chaos.claims import churn
from tests.testbed.dra import API, CLAIMS, install, make_claim, offered, with_claim
from tests.testbed.images import IMAGE
from tests.testbed.node import RESTRICTED, SHARE
from tests.testbed.outage import restart_without_the_agent
from tests.testbed.parts import REPO
from tests.testbed.rig import A100_IN_MIG_MODE, mig_uuid, uuid, write_mig_layout
from tests.testbed.sandbox import TESTBED
from tests.testbed.waiting import eventually

NODE = "second-node"


def start(node, *wishes, **options):
    name = make_claim(node, RESTRICTED, *wishes, **options)["metadata"]["name"]
    pod = node.restricted(node.workload(namespace=RESTRICTED))
    return node.create(with_claim(pod, resourceClaimName=name))


def reaches(node, pod):
    """The pod's share, and the group whose daemon it reaches. That must be its GPU's."""
    script = f"{SHARE}; cuinit; echo $NVIDIA_VISIBLE_DEVICES"
    script += "; grep -o 'gpu./pipe /run/nvidia-mps ro' /proc/self/mountinfo"
    memory, threads, code, gpu, group, *_ = node.sh(pod, script).replace("/", " ").split()
    assert (code, gpu) == ("805", uuid(int(group[3])))
    return memory, threads, group


def clear(node):
    node.call("DELETE", f"/api/v1/namespaces/{RESTRICTED}/pods")
    node.call("DELETE", f"{API}/namespaces/{RESTRICTED}/resourceclaims")
    claims = f"{API}/resourceclaims"
    eventually(lambda: not node.call("GET", claims)["items"], timeout=120, pause=0.2)


@pytest.fixture(scope="module", autouse=True)
def driver(node):
    install(node)
    yield
    clear(node)
    node.kubectl("delete", "resourceclaimtemplates", "--all", "-n", RESTRICTED)
    node.uninstall()


def test_a_claim_that_nothing_uses_or_matches_is_named(node):
    def findings(pod):
        name = f"{RESTRICTED}/{pod['metadata']['name']}"
        return {
            each["id"]: each
            for each in json.loads(node.mps("doctor", name, "--json").stdout)["findings"]
        }

    def with_selector(name, expression):
        wish = {
            "deviceClassName": "mps-agent.io",
            "selectors": [{"cel": {"expression": expression}}],
        }
        spec = {"devices": {"requests": [{"name": "gpu", "exactly": wish}]}}
        node.call(
            "POST",
            f"{API}/namespaces/{RESTRICTED}/resourceclaims",
            {"metadata": {"name": name}, "spec": spec},
        )
        pod = node.restricted(node.workload(namespace=RESTRICTED))
        node.until(
            pod := node.create(with_claim(pod, resourceClaimName=name)),
            lambda pod: "cannot allocate" in str(pod["status"]),
        )
        return pod

    name = make_claim(node, RESTRICTED, {"memory": "4Gi"})["metadata"]["name"]
    unused = with_claim(
        node.restricted(node.workload(namespace=RESTRICTED)), resourceClaimName=name
    )
    del unused["spec"]["containers"][0]["resources"]
    node.running(node.create(unused))
    eventually(
        lambda: "resources.claims" in findings(unused).get("not-a-tenant", {}).get("cure", "")
    )
    eventually(lambda: "4096/" in node.mps("status").stdout, pause=0.5)

    model = 'device.attributes["mps-agent.io"].model'
    assert "Tesla T4" in findings(with_selector("short", f'{model} == "T4"'))["no-match"]["cure"]
    unsure = findings(with_selector("other", f'{model}.startsWith("A")'))
    assert "either no GPU matches" in unsure["unscheduled"]["message"]
    clear(node)


def test_a_runtime_that_ignores_cdi_is_reported_and_gets_no_more_pods(node):
    config = node.box.work / "containerd.toml"
    before = config.read_text()

    def restart_containerd(text):
        config.write_text(text)
        node.box.inside(TESTBED / "containerd.sh")

    restart_containerd(before.replace("enable_cdi = true", "enable_cdi = false"))
    try:
        node.running(pod := start(node, {"memory": "4000Mi"}))
        assert node.sh(pod, SHARE) == ""
        assert (
            "without its MPS pipe"
            in eventually(lambda: node.events(pod, "MpsOutsideMps"), timeout=60)[0]
        )
        assert node.mps("doctor", f"{RESTRICTED}/{pod['metadata']['name']}").returncode == 1
        eventually(lambda: not node.call("GET", f"{API}/resourceslices")["items"], timeout=60)
    finally:
        restart_containerd(before)
        clear(node)
    eventually(lambda: len(node.call("GET", f"{API}/resourceslices")["items"]) == 2, timeout=60)


def test_the_scheduler_counts_by_gpu(node):
    first, second = (start(node, {"memory": "9000Mi"}) for _ in range(2))
    node.running(first, second)
    third, small = start(node, {"memory": "9000Mi"}), start(node, {"memory": "6000Mi"})
    node.running(small)
    node.until(third, lambda pod: "cannot allocate all claims" in str(pod["status"]))
    found = [reaches(node, pod) for pod in (first, second, small)]
    assert [each[:2] for each in found] == [("0=9000M", "58")] * 2 + [("0=6000M", "39")]
    assert found[0][2] != found[1][2]

    name = f"{RESTRICTED}/{small['metadata']['name']}"
    eventually(lambda: name in node.mps("status", name).stdout, pause=0.5)
    assert "is set up for 6000 MiB and 39% of threads" in node.mps("doctor", name).stdout
    waits = node.mps("doctor", f"{RESTRICTED}/{third['metadata']['name']}").stdout
    assert [each for each in ("cluster-full", "no-share") if f"[{each}]" in waits] == [
        "cluster-full"
    ]
    assert "gives each client" in node.mps("restart", name).stdout

    node.delete(first, grace=1)
    node.running(third)
    assert reaches(node, third) == found[0]
    clear(node)


def test_the_example_a_selector_the_whole_gpu_and_two_gpus(node):
    template, pod = yaml.safe_load_all((REPO / "examples/dra-pod.yaml").read_text())
    node.call("POST", f"{API}/namespaces/{RESTRICTED}/resourceclaimtemplates", template)
    pod["metadata"]["namespace"] = RESTRICTED
    pod["spec"]["containers"][0] |= {"image": IMAGE, "command": ["sleep", "infinity"]}
    pod["spec"]["terminationGracePeriodSeconds"] = 1
    node.running(node.create(node.restricted(pod)))
    *share, group = reaches(node, pod)
    assert share == ["0=4000M", "25"]

    other = uuid(1 - int(group[3]))
    facts = f'uuid == "{other}"', 'model == "Tesla T4"', "driverMajor >= 550"
    facts += ('computeCapability.isGreaterThan(semver("6.0.0"))',)
    selectors = [{"cel": {"expression": f'device.attributes["mps-agent.io"].{f}'}} for f in facts]
    node.running(whole := start(node, {"selectors": selectors}))
    assert reaches(node, whole)[:2] == ("0=15360M", "100")
    clear(node)

    wide = start(node, {"memory": "9000Mi"}, {"memory": "9000Mi"})
    said = eventually(lambda: node.events(wide, "FailedPrepareDynamicResources"), timeout=60)
    assert "would get 2 GPUs" in said[0]
    clear(node)


def test_doctor_tells_why_a_pod_has_no_node(node):
    huge = start(node, {"memory": "40Gi"})
    pod = node.restricted(node.workload(namespace=RESTRICTED))
    lost = node.create(with_claim(pod, resourceClaimTemplateName="misspelt"))
    for pod, finding, words in (
        (huge, "too-large", "largest has memory: 15Gi"),
        (lost, "no-claim", "ResourceClaimTemplate misspelt"),
    ):
        said = node.mps("doctor", "-n", RESTRICTED, f"pod/{pod['metadata']['name']}").stdout
        assert f"[{finding}]" in said
        assert words in said
    clear(node)


def test_two_whole_gpus_beside_a_share_and_a_mig_instance(node):
    """A third T4 and an A100 appear while the driver runs."""
    node.set_gpus(3)
    write_mig_layout(node.driver / "nvml", 3, {1: 2, 5: 1})
    with (node.driver / "nvml/gpus").open("a") as gpus:
        gpus.write(f"{uuid(3)} {A100_IN_MIG_MODE}\n")
    eventually(lambda: len(offered(node)) == 5, timeout=60, pause=0.2)

    def where(fact):
        return {"selectors": [{"cel": {"expression": f'device.attributes["mps-agent.io"].{fact}'}}]}

    t4 = where('model == "Tesla T4"')
    options = {"processes": 4, "priority": "below-normal", "threadLimit": False}
    node.running(part := start(node, t4 | {"memory": "8000Mi"}, parameters=options))
    both = start(node, t4, t4)
    instance = start(node, where('model.endsWith("MIG 1g.5gb")') | {"memory": "2432Mi"})
    node.running(both, instance)
    told = "echo $CUDA_MPS_CLIENT_PRIORITY $GPU_SHARE_MIB $GPU_SHARE_FRACTION"
    assert node.sh(part, f"{SHARE}; {told}; cuinit").split() == [
        "0=2000M",
        "1",
        "2000",
        "0.0651",
        "805",
    ]
    gpus, code = node.sh(both, "echo $NVIDIA_VISIBLE_DEVICES; env | grep CUDA_MPS; cuinit").split()
    used = [*gpus.split(","), node.sh(part, "echo $NVIDIA_VISIBLE_DEVICES")]
    assert (sorted(used), code) == ([uuid(0), uuid(1), uuid(2)], "100")
    name = f"{RESTRICTED}/{both['metadata']['name']}"
    eventually(lambda: "[whole-gpus]" in node.mps("doctor", name).stdout, pause=0.5)
    for gpu in gpus.split(","):
        (tenant,) = eventually(lambda gpu=gpu: node.group(f"gpu{gpu[-1]}")["tenants"])
        assert (tenant["name"], tenant["mps"]) == (both["metadata"]["name"], False)
    script = f"{SHARE}; echo $NVIDIA_VISIBLE_DEVICES; cuinit"
    script += "; grep -o 'gpu[^/]*/pipe /run/nvidia-mps ' /proc/self/mountinfo"
    assert node.sh(instance, script).split()[:5] == [
        "0=2432M",
        "50",
        mig_uuid(3, 5),
        "805",
        "gpu3-mig5/pipe",
    ]
    assert node.group("gpu3-mig5")["limits"] == {"memory_mib": 2432, "thread_percentage": 50}
    for size in ("0/8000M", "0/30720M", "0/2432M"):
        eventually(lambda size=size: size in node.mps("status", "-n", RESTRICTED).stdout, pause=0.5)
    clear(node)
    write_mig_layout(node.driver / "nvml", 3, {})
    eventually(lambda: len(offered(node)) == 3, timeout=60, pause=0.2)
    node.set_gpus(2)
    eventually(lambda: len(offered(node)) == 2, timeout=60, pause=0.2)


def test_claims_that_name_a_request(node):
    """The container names `gpu`, which is a firstAvailable in one, and has a spare beside it."""
    pods = []
    for claim in (CLAIMS["first-available"], CLAIMS["unused-request"]):
        node.call("POST", f"{API}/namespaces/{RESTRICTED}/resourceclaims", claim)
        pod = node.restricted(node.workload(namespace=RESTRICTED))
        pod["spec"]["containers"][0]["resources"] = {"claims": [{"name": "gpu", "request": "gpu"}]}
        pods.append(node.create(with_claim(pod, resourceClaimName=claim["metadata"]["name"])))
    node.running(*pods)
    assert [reaches(node, pod)[0] for pod in pods] == ["0=4000M", "0=1000M"]

    group = reaches(node, pods[0])[2]
    assert restart_without_the_agent(node, group, pods[0]) == ["0=4000M", "26", "805"]
    eventually(lambda: len(offered(node)) == 2)
    clear(node)


def test_a_claim_that_moves_after_a_forced_deletion_gives_the_new_gpu(node):
    def pod_of_the_claim():
        pod = node.restricted(node.workload(namespace=RESTRICTED))
        pod["spec"]["terminationGracePeriodSeconds"] = 60
        return with_claim(pod, resourceClaimName=name)

    name = make_claim(node, RESTRICTED, {"memory": "9000Mi"})["metadata"]["name"]
    claim = f"{API}/namespaces/{RESTRICTED}/resourceclaims/{name}"
    node.running(first := node.create(pod_of_the_claim()))
    old = reaches(node, first)[2]
    record = node.root / f".claims/{node.call('GET', claim)['metadata']['uid']}.json"
    prepared_at = record.stat().st_mtime_ns
    node.delete(first, grace=60)  # the kubelet keeps to this, and so holds on to the claim
    eventually(lambda: node.events(first, "Killing"))
    lingering = node.pids(first)
    node.delete(first)
    eventually(lambda: "allocation" not in node.call("GET", claim)["status"], pause=0.05)
    on_old = f'device.attributes["mps-agent.io"].uuid == "{uuid(int(old[3]))}"'
    rival = start(node, {"memory": "9000Mi", "selectors": [{"cel": {"expression": on_old}}]})
    node.until(rival, lambda pod: pod["spec"].get("nodeName"))
    node.running(second := node.create(pod_of_the_claim()))
    assert record.stat().st_mtime_ns == prepared_at, "the kubelet prepared the claim again"
    assert reaches(node, second)[2] != old
    node.box.inside("kill", "-KILL", *lingering, *node.pids(second))
    node.delete(second, grace=1)
    clear(node)


def test_claims_come_and_go_with_kills_between(node):
    def agents_replaced():
        status = json.loads((node.root / "gpu0/status.json").read_text())
        return status["event_counts"].get("AgentRestarted", 0)

    before = agents_replaced()
    assert churn(node, 10) == {"agent": 1}
    assert agents_replaced() == before + 1


def test_a_claim_outlasts_a_restart_of_the_kubelet_and_a_reboot(node):
    node.running(pod := start(node, {"memory": "3000Mi", "threads": "10"}))
    before = reaches(node, pod)
    slices = {s["metadata"]["uid"] for s in node.call("GET", f"{API}/resourceslices")["items"]}
    node.box.inside(TESTBED / "kubelet.sh")
    eventually(
        lambda: not any(uid in str(node.call("GET", f"{API}/resourceslices")) for uid in slices)
    )
    eventually(lambda: len(offered(node)) == 2)

    node.box.inside(TESTBED / "reboot.sh")
    node.until_restarted(pod)
    assert reaches(node, pod) == before
    (spec,) = node.box.files.glob("run/cdi/*mps-agent*")
    assert "0=3000M" in json.dumps(spec.read_text())
    clear(node)
