"""Two halves of one GPU on driver 580, in each mode, on the real kubelet with NVIDIA's daemon.

The chart has its defaults, but for a shorter grace. `cuinit` prints 805 if it reaches a daemon.
"""

import json

import pytest

from tests.testbed.modes import MODES, Mode
from tests.testbed.node import RESTRICTED, SHARE, is_leaving


@pytest.fixture(scope="module", params=MODES)
def installed(node, request):
    (reserved := node.driver / "nvml/reserved").write_text("450")  # as on a T4
    (driver := node.driver / "nvml/driver").write_text("580")
    node.kubectl("label", "--overwrite", "node", "node1", "nvidia.com/gpu.memory=15360")
    mode = Mode(node, request.param)
    mode.helm("enforcement.graceSeconds=4")
    yield mode
    mode.uninstall()
    node.kubectl("label", "node", "node1", "nvidia.com/gpu.memory-")
    reserved.unlink()
    driver.unlink()


def test_every_pod_keeps_its_own_shm(node, installed):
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
    yield lambda *words: node.mps(*words, f"--kubeconfig={path}")
    node.kubectl("delete", "serviceaccount,role,rolebinding", "engineer", *in_namespace)


def test_four_workers_give_way_to_a_neighbour_and_their_owner_sees_why(node, installed, engineer):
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
        installed.end(neighbour)
    finally:
        (node.driver / "nvml/processes").unlink()
        (node.driver / "nvml/live-only").unlink()
