"""Tenants in a `restricted` namespace, on the real kubelet with NVIDIA's daemon. In order.

Without a GPU, `cuinit` prints 805 when it reached a daemon and 100 when it found none.
"""

import types

import pytest

from tests.testbed import release
from tests.testbed.cluster import KAI, Refused, reservation_pod
from tests.testbed.images import build_release_image
from tests.testbed.node import RESTRICTED, SHARE, group_of
from tests.testbed.outage import restart_without_the_agent
from tests.testbed.sandbox import TESTBED
from tests.testbed.waiting import eventually

NODE = "second-node"
CSI = "tenants.delivery=csi", "webhook.replicas=1"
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
    """`helm upgrade` from a release without CSI, with its reservation and a tenant, to CSI."""
    node.import_image(build_release_image(node.box, release.FIRST))
    node.helm(
        f"image.tag={release.FIRST}", "webhook.replicas=1", chart=release.chart(release.FIRST)
    )
    old = node.reserve()
    early = node.place(node.workload(gpu_fraction="0.25", mps="true"), old)
    assert old["spec"]["containers"][0]["image"] == release.image(release.FIRST)
    node.helm(*CSI)
    node.kubectl("-n", "mps-agent", "rollout", "status", "daemonset/mps-agent-node")
    node.add_restricted_namespace()
    new = node.reserve()
    half = node.place(tenant(node, gpu_fraction="0.5", **{"mps-agent.io/shared-shm": "true"}), new)
    small = node.place(tenant(node, **NEW_FORM), new)
    node.running(early, half, small)
    yield types.SimpleNamespace(old=old, early=early, new=new, half=half, small=small)
    node.call("DELETE", f"/api/v1/namespaces/{RESTRICTED}/pods?gracePeriodSeconds=0")
    node.uninstall()


def test_restricted_pods_get_their_shares_without_an_init_container(node, gpu):
    assert gets(node, gpu.half) == ["0=7680M", "50", "805", "805"]
    assert gets(node, gpu.small) == ["0=3072M", "20", "805", "805"]
    spec = node.get(gpu.half)["spec"]
    assert ("initContainers" in spec, "imagePullSecrets" in spec) == (False, False)
    mounts = [line.split() for line in node.sh(gpu.half, "cat /proc/self/mountinfo").splitlines()]
    group = f"/mps-agent/{group_of(gpu.new)}"
    assert {(m[3], m[4], m[5][:2]) for m in mounts if m[3].startswith("/mps-agent")} == {
        (f"{group}/pipe", "/run/nvidia-mps", "ro"),
        (f"{group}/pipe", "/tmp/nvidia-mps", "ro"),
        (f"{group}/shm", "/dev/shm", "rw"),
    }
    node.sh(gpu.half, "echo hello >/dev/shm/file")
    assert node.sh(gpu.new, "cat /dev/shm/file") == "hello"
    eventually(lambda: node.events(gpu.small, "MpsNeedsSharedShm"))
    assert node.events(gpu.half, "MpsNeedsSharedShm") == []


def test_both_kinds_of_tenant_share_a_reservation_of_the_last_release(node, gpu):
    daemon = node.status(gpu.old)["daemon_pid"]
    node.running(late := node.place(tenant(node, gpu_fraction="0.5"), gpu.old))
    assert gets(node, gpu.early) == ["0=3840M", "25", "805", "805"]
    assert gets(node, late) == ["0=7680M", "50", "805", "805"]
    assert node.status(gpu.old)["daemon_pid"] == daemon
    table = node.sh(node.ours("node"), f"mps-agent status {group_of(gpu.old)} || true")
    assert late["metadata"]["name"] in table
    for pod in (late, gpu.early):
        node.delete(pod)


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
    assert "the gate holds it" in said and "agent has not started yet" in said
    node.kubectl("create", "configmap", "-n", KAI, "hold-csi")
    node.running(pod)
    assert gets(node, pod) == ["0=3840M", "25", "805", "805"]
    ends(node, pod)
    node.delete(late)


def test_a_container_does_not_start_again_without_a_daemon(node, gpu):
    assert restart_without_the_agent(node, group_of(gpu.new), gpu.small) == ["0=3072M", "20", "805"]


def test_it_holds_across_restarts_of_kubelet_and_node_service(node, gpu):
    before = registrations(node)
    node.box.inside(TESTBED / "kubelet.sh")
    node.until_answered(lambda: registrations(node) > before)
    old = node.ours("node")
    node.delete(old)
    eventually(lambda: node.ours("node")["metadata"]["uid"] != old["metadata"]["uid"])
    node.running(pod := node.place(tenant(node, gpu_fraction="0.1"), gpu.new))
    assert (gets(node, pod)[-1], gets(node, gpu.half)[-1]) == ("805", "805")
    assert node.get(gpu.half)["status"]["containerStatuses"][0]["restartCount"] == 0
    ends(node, pod)


def test_it_holds_across_a_reboot(node, gpu):
    node.box.inside(TESTBED / "reboot.sh")
    for pod in (gpu.half, gpu.small):
        node.until_restarted(pod)
    assert gets(node, gpu.half) == ["0=7680M", "50", "805", "805"]
    node.sh(gpu.half, "echo again >/dev/shm/file")
    assert node.sh(gpu.new, "cat /dev/shm/file") == "again"


def test_neither_a_way_back_to_host_path_nor_an_uninstall_strands_a_pod(node, gpu):
    node.helm("webhook.replicas=1")
    node.running(on_old := node.place(node.workload(gpu_fraction="0.1", mps="true"), gpu.old))
    assert gets(node, on_old) == ["0=1536M", "10", "805", "805"]  # it keeps no link to its daemon
    with pytest.raises(Refused, match="violates PodSecurity"):
        node.create(tenant(node, gpu_fraction="0.1"))
    assert "tenants.delivery" in str(node.warnings)
    ends(node, gpu.small)

    said = node.box.inside("helm", "uninstall", "-n", "mps-agent", "mps-agent").stdout
    assert ("mps-agent-node" in said, gets(node, gpu.half)[-1]) == (True, "805")
    ends(node, gpu.half)
    assert list((node.root / ".volumes").iterdir()) == []
    node.remove_csi_driver()
    assert node.kubectl("get", "csidrivers,daemonsets", "-A", "-o", "name") == ""
