"""Tenants in a `restricted` namespace, on the real kubelet with NVIDIA's daemon.

Without a GPU, `cuinit` prints 805 when it reached a daemon and 100 when it found none.
"""

import types

import pytest

from tests.testbed.cluster import KAI, Refused, reservation_pod
from tests.testbed.node import RESTRICTED, SHARE, group_of
from tests.testbed.outage import restart_without_the_agent
from tests.testbed.sandbox import TESTBED
from tests.testbed.waiting import eventually

NODE = "second-node"
NEW_FORM = {"nvidia.com/container.main.gpu-memory.request": "3Gi"}


def tenant(node, **annotations):
    return node.restricted(node.workload(namespace=RESTRICTED, mps="true", **annotations))


def gets(node, pod):
    return node.sh(pod, f"{SHARE}; cuinit; env -i $(which cuinit)").split()


def ends(node, pod):
    def gone():
        try:
            node.get(pod)
        except Refused:
            return True

    node.delete(pod, grace=1)
    eventually(gone, lambda: node.kubectl("get", "events", "-A")[-3000:], 120, 0.2)


def refusal(node, pod):
    return eventually(lambda: node.events(pod, "FailedMount"), timeout=60, pause=0.2)[-1]


def registrations(node):
    return node.logs(node.ours("node"), "node").count("registered with the kubelet")


@pytest.fixture(scope="module")
def gpu(node):
    node.offer_gpus(3)
    node.helm("webhook.replicas=1")
    node.add_restricted_namespace()
    new = node.reserve()
    half = node.place(tenant(node, gpu_fraction="0.5"), new)
    small = node.place(tenant(node, **NEW_FORM), new)
    node.running(half, small)
    yield types.SimpleNamespace(new=new, half=half, small=small)
    node.uninstall()


def test_restricted_pods_get_their_shares_without_an_init_container(node, gpu):
    assert gets(node, gpu.half) == ["0=7680M", "50", "805", "805"]
    assert gets(node, gpu.small) == ["0=3072M", "20", "805", "805"]
    spec = node.get(gpu.half)["spec"]
    assert "initContainers" not in spec
    assert "imagePullSecrets" not in spec
    mounts = [line.split() for line in node.sh(gpu.half, "cat /proc/self/mountinfo").splitlines()]
    group = f"/mps-agent/{group_of(gpu.new)}"
    assert {(m[3], m[4], m[5][:2]) for m in mounts if m[3].startswith("/mps-agent")} == {
        (f"{group}/pipe", "/run/nvidia-mps", "ro"),
        (f"{group}/pipe", "/tmp/nvidia-mps", "ro"),
    }


def test_a_pod_that_writes_the_volume_itself_gets_no_pipe(node, gpu):
    pod = node.restricted(node.workload(namespace=RESTRICTED))
    half = node.get(gpu.half)["metadata"]
    claimed = {f"csi.storage.k8s.io/pod.{key}": half[key] for key in ("name", "namespace", "uid")}
    volume = {"driver": "mps-agent.io", "readOnly": True}
    volume["volumeAttributes"] = claimed | {"group": group_of(gpu.new)}
    pod["metadata"]["labels"] = {"runai-gpu-group": group_of(gpu.new)}
    pod["spec"]["nodeName"] = "node1"
    pod["spec"]["volumes"].append({"name": "own", "csi": volume})
    pod["spec"]["containers"][0]["volumeMounts"].append({"name": "own", "mountPath": "/own"})
    node.create(pod)
    assert f"{pod['metadata']['name']} has no MPS share" in refusal(node, pod)
    ends(node, pod)


def test_a_pod_waits_for_its_group_and_says_why(node, gpu):
    late = node.with_driver(reservation_pod("late"))
    late["metadata"]["annotations"] = {"mps-agent.io/gpu-memory-mib": "15360"}
    late["spec"]["volumes"].append({"name": "hold", "configMap": {"name": "hold-csi"}})
    late["spec"]["containers"][0]["volumeMounts"].append({"name": "hold", "mountPath": "/hold"})
    pod = node.place(tenant(node, gpu_fraction="0.25"), node.create(late))
    assert "agent has not started yet" in refusal(node, pod)
    said = node.mps("doctor", f"{RESTRICTED}/{pod['metadata']['name']}").stdout
    assert "[gate]" in said and "agent has not started yet" in said
    node.kubectl("create", "configmap", "-n", KAI, "hold-csi")
    node.running(pod)
    assert gets(node, pod) == ["0=3840M", "25", "805", "805"]
    ends(node, pod)
    node.delete(late)


def test_a_container_does_not_start_again_without_a_daemon(node, gpu):
    """On a GPU of its own: a starting kubelet may fail a reservation that has ever restarted."""
    reservation = node.reserve()
    node.running(pod := node.place(tenant(node, **NEW_FORM), reservation))
    assert restart_without_the_agent(node, group_of(reservation), pod) == ["0=3072M", "20", "805"]
    ends(node, pod)
    node.delete(reservation)


def test_it_holds_across_restarts_of_kubelet_and_node_service(node, gpu):
    before = registrations(node)
    node.box.inside(TESTBED / "kubelet.sh")
    node.until_answered(lambda: registrations(node) > before)
    old = node.ours("node")
    node.delete(old)
    eventually(lambda: node.ours("node")["metadata"]["uid"] != old["metadata"]["uid"])
    node.running(pod := node.place(tenant(node, gpu_fraction="0.1"), gpu.new))
    assert (gets(node, pod)[-1], gets(node, gpu.half)[-1]) == ("805", "805")
    assert node.restarts(gpu.half) == 0
    ends(node, pod)


@pytest.mark.spends
def test_neither_another_mode_nor_an_uninstall_strands_a_pod(node, gpu):
    node.helm("kai.enabled=false", "dra.enabled=true", "dra.nodeSelector.pool=elsewhere")
    ends(node, gpu.small)

    said = node.box.inside("helm", "uninstall", "-n", "mps-agent", "mps-agent").stdout
    assert "mps-agent-node" in said
    assert gets(node, gpu.half)[-1] == "805"
    ends(node, gpu.half)
    assert list((node.root / ".volumes").iterdir()) == []
    node.remove_csi_driver()
    assert node.kubectl("get", "csidrivers,daemonsets", "-A", "-o", "name") == ""
