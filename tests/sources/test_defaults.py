"""Each mode with no value but itself and the image, on the real kubelet with NVIDIA's daemon.

The rig adds only what stands for the GPU: the driver's directory, and no MPS server at the start.
The tenants are in a `restricted` namespace. `cuinit` prints 805 when it has reached a daemon.
"""

import pytest

from tests.testbed.metrics import values
from tests.testbed.modes import MODES, Mode
from tests.testbed.node import SHARE
from tests.testbed.waiting import eventually

NODE = "second-node"


@pytest.fixture(scope="module", params=MODES)
def installed(node, request):
    (node.driver / "nvml/reserved").write_text("450")  # as on a T4
    mode = Mode(node, request.param)
    mode.helm()
    yield mode
    mode.uninstall()
    (node.driver / "nvml/reserved").unlink()


@pytest.fixture(scope="module")
def pods(installed):
    """Two halves of one GPU, and a half of the other."""
    started = [installed.start() for _ in range(3)]
    groups = [installed.group_of(pod)["name"] for pod in started]  # DRA's scheduler takes any GPU
    return sorted(started, key=lambda pod: -groups.count(groups[started.index(pod)]))


def test_two_halves_fit_beside_what_the_driver_reserves(node, installed, pods):
    for pod in pods:
        assert node.sh(pod, f"{SHARE}; cuinit").split() == ["0=7423M", "50", "805"]


def test_the_port_names_tenants_only_to_those_who_have_its_key(node, installed, pods):
    name = pods[0]["metadata"]["name"]
    eventually(lambda: values(node.scrape(), "pod_memory_share_bytes", pod=name))
    public = node.scrape(with_key=False)
    assert values(public, "workloads")
    assert "restricted" not in public and name not in public
    address = node.ours("node")["status"]["podIP"]
    for route in ("v1/status", "v1/events", "v1/log?group=gpu0", "v1/status?key=x", "?key=x"):
        assert node.run("curl", "-s", "-w%{http_code}", f"{address}:9450/{route}").endswith("401")
    assert name in node.mps("status", f"restricted/{name}").stdout


def test_before_580_the_pods_of_one_gpu_share_their_daemons_bounded_shm(node, installed, pods):
    writer, neighbour, elsewhere = pods
    node.sh(writer, "echo secret >/dev/shm/file")
    assert node.sh(neighbour, "cat /dev/shm/file") == "secret"
    assert node.run("cat", f"/proc/{installed.daemon_of(writer)}/root/dev/shm/file") == "secret"
    assert node.sh(elsewhere, "ls /dev/shm") == ""
    device, size = node.sh(
        writer, "stat -c %d /dev/shm; df --output=size -h /dev/shm | tail -1"
    ).split()
    assert device != node.run("stat", "-c", "%d", "/run")
    assert size == "8.0G"


def test_the_daemon_cannot_mount(node, installed, pods):
    status = node.run("grep", "CapEff", f"/proc/{installed.daemon_of(pods[0])}/status")
    assert int(status.split()[1], 16) == 1 << 1 | 1 << 5 | 1 << 7  # DAC_OVERRIDE, KILL and SETUID


@pytest.mark.spends
def test_files_go_with_their_gpus_last_pod_and_no_sooner(node, installed, pods):
    writer, neighbour, elsewhere = pods
    installed.start_without_mps(beside=writer)  # which keeps the reservation
    daemon = installed.daemon_of(writer)
    node.sh(writer, "echo secret >/dev/shm/file")
    node.sh(elsewhere, "touch /dev/shm/other-gpu")
    node.sh(neighbour, "touch /dev/shm/cuda.shm.0.1.1")  # as its server's would be named
    installed.end(writer)
    assert node.sh(neighbour, "cat /dev/shm/file") == "secret"
    installed.end(neighbour)
    eventually(lambda: node.run("ls", f"/proc/{daemon}/root/dev/shm") == "cuda.shm.0.1.1")
    assert node.sh(elsewhere, "ls /dev/shm") == "other-gpu"
