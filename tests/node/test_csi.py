"""The CSI driver's socket, asked what a real kubelet does not ask."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from signal import SIGKILL

import grpc
import pytest

from mps_agent.k8s.protos import csi_pb2 as csi
from mps_agent.sources.kai.names import GPU_STAMP
from tests.testbed import parts
from tests.testbed.cluster import free_port
from tests.testbed.rig import PROGRAM, uuid
from tests.testbed.shared_gpu import LABEL, Shared
from tests.testbed.waiting import eventually


class Driver:
    def __init__(self, rig, cluster, program=PROGRAM):
        self.kubelet = rig.dir / "kubelet"
        for name in ("pods", "plugins_registry"):
            (self.kubelet / name).mkdir(parents=True, exist_ok=True)
        words = "--csi", f"--kubelet-dir={self.kubelet}", f"--port={free_port()}"
        env = {"KUBECONFIG": str(cluster.admin), "NODE_NAME": "node1"}
        self.process = rig.start("node", "--address=127.0.0.1", *words, env=env, program=program)
        self.socket = self.kubelet / "plugins_registry/mps-agent.io-CSIPlugin.sock"

    def target(self, pod):
        volume = f"pods/{pod['metadata']['uid']}/volumes/kubernetes.io~csi/mps-agent"
        (self.kubelet / volume).mkdir(parents=True, exist_ok=True)
        return self.kubelet / volume / "mount"

    def publish(self, pod, target=None, readonly=True, **attributes):
        context = {f"csi.storage.k8s.io/pod.{k}": pod["metadata"][k] for k in ("name", "namespace")}
        context |= attributes
        request = csi.NodePublishVolumeRequest(
            target_path=str(target or self.target(pod)), readonly=readonly, volume_context=context
        )
        return self._refusal("NodePublishVolume", request)

    def unpublish(self, target):
        request = csi.NodeUnpublishVolumeRequest(target_path=str(target))
        return self._refusal("NodeUnpublishVolume", request)

    def _refusal(self, name, request):
        options = [("grpc.initial_reconnect_backoff_ms", 100)]
        with grpc.insecure_channel(f"unix:{self.socket}", options) as channel:
            try:
                call = channel.unary_unary(f"/csi.v1.Node/{name}")
                call(request.SerializeToString(), timeout=60, wait_for_ready=True)
            except grpc.RpcError as error:
                return error.details()
        return ""


@pytest.fixture
def group(rig, cluster, token):
    return Shared(rig, cluster, token)


def test_only_a_pods_own_path_and_a_read_only_pipe_are_published(rig, cluster, group):
    driver, pod, other = Driver(rig, cluster), group.join(1000, 10), group.join(gpu_memory="9")
    assert "must be readOnly" in driver.publish(pod, readonly=False)
    assert "has been replaced" in driver.publish(pod, driver.target(other))
    assert "no MPS share" in driver.publish(other)
    (bystander := rig.dir / "bystander").touch()
    for path in (bystander, f"{driver.target(pod)}/../../../../../../bystander"):
        assert "is no pod's volume" in driver.publish(pod, path)
        assert (driver.unpublish(path), bystander.exists()) == ("", True)

    assert (driver.publish(pod), driver.target(pod).resolve()) == ("", rig.pipe(group.name))
    assert [driver.unpublish(driver.target(pod)) for _ in range(2)] == ["", ""]
    assert (driver.target(pod).is_symlink(), rig.pipe(group.name).exists()) == (False, True)


def test_a_running_pod_is_published_again_at_once_but_not_after_a_reboot(rig, cluster, group):
    driver, pod = Driver(rig, cluster), group.join(1000, 10)
    assert driver.publish(pod) == ""
    group.agent.stop(SIGKILL)
    eventually(lambda: rig.status(group.name)["state"] == "unsupervised")
    driver.socket.unlink()  # and the driver listens anew
    assert driver.publish(pod) == ""
    shutil.rmtree(rig.root / ".volumes")  # the group's directory is back before its daemon
    assert not driver.target(pod).exists()
    assert "agent is not running" in driver.publish(pod)


def test_the_links_of_a_pod_that_went_unseen_are_removed(rig, cluster, group):
    driver, gone, staying = Driver(rig, cluster), group.join(1000, 10), group.join(1000, 10)
    assert [driver.publish(pod) for pod in (gone, staying)] == ["", ""]
    driver.process.stop(SIGKILL)
    shutil.rmtree(driver.kubelet / "pods" / gone["metadata"]["uid"])
    assert Driver(rig, cluster).publish(staying) == ""
    assert [link.name.split("_")[0] for link in (rig.root / ".volumes").iterdir()] == [
        staying["metadata"]["uid"]
    ]


def test_the_pods_of_a_dead_group_hold_up_no_other(rig, cluster, group):
    driver, healthy = Driver(rig, cluster), group.join(1000, 10)
    down = {"mps-agent.io/group": "down"}
    waiting = [group.join(1000, 10, labels={LABEL: "down"}, **down) for _ in range(40)]
    with ThreadPoolExecutor(41) as pool:
        assert all("has not started yet" in why for why in pool.map(driver.publish, waiting))
        again = [pool.submit(driver.publish, pod) for pod in waiting]  # these may wait longer
        eventually(lambda: sum(each.done() for each in again) >= 32)
        assert driver.publish(healthy) == ""
        assert not all(each.done() for each in again)
        driver.process.stop(SIGKILL)


def test_a_volume_dangles_without_a_daemon_and_waits_for_its_own_gpu(rig, cluster, group):
    driver, pod = Driver(rig, cluster), group.join(1000, 10, **{GPU_STAMP: uuid(0)})
    elsewhere = group.join(9000, 10, **{GPU_STAMP: uuid(1)})
    assert "Delete the pod" in driver.publish(elsewhere)
    assert group.violation("wrong_gpu")["pod"] == elsewhere["metadata"]["name"]
    group.ceiling(1000, 10)

    assert driver.publish(pod) == ""
    group.kill()
    assert (driver.target(pod) / "control").exists()
    rig.signal_daemon(SIGKILL, group.name)
    eventually(lambda: not driver.target(pod).exists())


@pytest.mark.parametrize(
    ("version", "directory", "is_shared"),
    [("550", "shm-or/own", True), ("580", "shm-or/own", False), ("580", "shm", True)],
)
def test_the_nodes_driver_decides_whose_shm_a_pod_gets(
    rig, cluster, token, version, directory, is_shared
):
    (rig.nvml / "driver").write_text(version)
    private = "unshare", "--mount", "sh", "-c", 'mount -t tmpfs x /dev/shm && exec "$@"', "-"
    parts.need_root()
    group = Shared(rig, cluster, token, f"--shm-volume={rig.dir}/servers", prefix=private)
    driver, pod = Driver(rig, cluster), group.join(1000, 10)
    assert "must be readOnly" in driver.publish(pod, readonly=False, directory="shm-or/../../x")
    assert driver.publish(pod, readonly=False, directory=directory) == ""
    own = driver.target(pod).parents[2] / "kubernetes.io~empty-dir/own"
    assert driver.target(pod).resolve() == (rig.dir / "servers" if is_shared else own)
