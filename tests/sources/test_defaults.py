"""Each mode with no value but itself and the image, on the real kubelet with NVIDIA's daemon.

The rig adds only what stands for the GPU: the driver's directory, and no MPS server at the start.
The tenants are in a `restricted` namespace. `cuinit` prints 805 when it has reached a daemon.
"""

import json

import pytest

from tests.testbed.metrics import values
from tests.testbed.modes import MODES, Mode
from tests.testbed.node import RESTRICTED, SHARE, is_leaving
from tests.testbed.waiting import eventually

NODE = "second-node"


@pytest.fixture(scope="module", params=MODES)
def installed(node, request):
    (node.driver / "nvml/reserved").write_text("450")  # as on a T4
    node.kubectl("label", "--overwrite", "node", "node1", "nvidia.com/gpu.memory=15360")
    mode = Mode(node, request.param)
    mode.helm()
    yield mode
    mode.uninstall()
    for name in ("reserved", "driver"):
        (node.driver / "nvml" / name).unlink(missing_ok=True)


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


def test_files_go_with_their_gpus_last_pod_and_no_sooner(node, installed, pods):
    writer, neighbour, elsewhere = pods
    keeps_the_reservation = installed.start_without_mps(beside=writer)
    daemon = installed.daemon_of(writer)
    node.sh(elsewhere, "touch /dev/shm/other-gpu")
    node.sh(neighbour, "touch /dev/shm/cuda.shm.0.1.1")  # as its server's would be named
    installed.end(writer)
    assert node.sh(neighbour, "cat /dev/shm/file") == "secret"
    installed.end(neighbour)
    eventually(lambda: node.run("ls", f"/proc/{daemon}/root/dev/shm") == "cuda.shm.0.1.1")
    assert node.sh(elsewhere, "ls /dev/shm") == "other-gpu"
    for pod in (elsewhere, *keeps_the_reservation):
        installed.end(pod)


def test_from_580_every_pod_keeps_its_own_shm(node, installed, pods):
    (node.driver / "nvml/driver").write_text("580")
    installed.replace_agents()
    writer = installed.start()
    neighbour = installed.start_beside(writer, own_shm="100Mi")
    assert installed.daemon_of(writer) == installed.daemon_of(neighbour)
    node.sh(writer, "touch /dev/shm/file")
    size = "df --output=size -h /dev/shm | tail -1"
    assert node.sh(writer, f"{size}; cuinit").split() == ["64M", "805"]
    assert node.sh(neighbour, f"ls /dev/shm; {size}") == "100M"
    for pod in (writer, neighbour):
        assert node.events(pod, "MpsShmReplaced") + node.events(pod, "MpsNeedsSharedShm") == []
        installed.end(pod)


@pytest.fixture(scope="module")
def engineer(node):
    """`kubectl mps`, for someone who may only read the tenants' namespace."""
    in_namespace = "-n", RESTRICTED
    node.add_restricted_namespace()
    node.kubectl("create", "serviceaccount", "engineer", *in_namespace)
    rights = "--verb=get,list", "--resource=pods,events,resourceclaims"
    node.kubectl("create", "role", "engineer", *rights, *in_namespace)
    who = f"--serviceaccount={RESTRICTED}:engineer"
    node.kubectl("create", "rolebinding", "engineer", "--role=engineer", who, *in_namespace)
    config = json.loads(node.kubectl("config", "view", "--raw", "-o", "json"))
    config["users"][0]["user"] = {"token": node.token("engineer", RESTRICTED)}
    (path := node.box.work / "engineer").write_text(json.dumps(config))
    return lambda *words: node.mps(*words, f"--kubeconfig={path}")


def test_four_workers_give_way_to_a_neighbour_and_their_owner_sees_why(node, installed, engineer):
    installed.replace_agents("enforcement.graceSeconds=4")
    greedy = installed.start()
    name, group = greedy["metadata"]["name"], installed.group_of(greedy)
    node.sh(greedy, "for n in 1 2 3; do sleep 900 >/dev/null 2>&1 & done")
    lines = (f"{group['gpu']['minor']} mps {pid} 3400 0\n" for pid in node.pids(greedy))
    (node.driver / "nvml/live-only").touch()
    (node.driver / "nvml/processes").write_text("".join(lines))
    try:
        installed.until(lambda: "13600/7423M" in engineer("status", "-n", RESTRICTED).stdout)
        seen = engineer("status", "-n", RESTRICTED)
        assert seen.returncode == 1
        assert "Set `processes` to 4" in seen.stdout
        assert "[over-share]" in engineer("doctor", "-n", RESTRICTED, name).stdout
        assert "forbidden" in engineer("status").stderr
        offers = engineer("capacity", "--models").stdout
        assert ("15360M" if installed.name == "kai" else "14846M") in offers, offers
        sampled_at = installed.group_of(greedy)["sampled_monotonic"]
        installed.until(lambda: installed.group_of(greedy)["sampled_monotonic"] > sampled_at + 6)
        assert not is_leaving(node.get(greedy))  # it harms nobody

        neighbour = installed.start_beside(greedy, namespace="default")
        (told, *_) = installed.until(lambda: node.events(greedy, "MpsEvicted"))
        assert "can be evicted for that" in told
        installed.until(lambda: installed.group_of(neighbour)["state"] == "ready")
        assert installed.group_of(neighbour)["clients"] == []
        assert node.sh(neighbour, f"{SHARE}; cuinit").split() == ["0=7423M", "50", "805"]
    finally:
        (node.driver / "nvml/processes").unlink()
