"""The chart on a real kubelet, with NVIDIA's real daemon and libcuda.

Without a GPU, `cuinit` prints 805 when it reached a daemon and 100 when it found none.
"""

import base64
import json
import re
import shlex
import shutil
import types

import pytest

from tests.testbed.cluster import KAI, Refused
from tests.testbed.images import IMAGE
from tests.testbed.node import SHARE, group_of
from tests.testbed.parts import REPO
from tests.testbed.waiting import eventually

OWN_SHM = {"mps-agent.io/shared-shm": "false"}
VALUES = "tenants.threadLimitOptOut=true"


def ceiling(node, reservation, memory, threads):
    wanted = {"memory_mib": memory, "thread_percentage": threads}
    return node.wait(reservation, lambda status: status["limits"] == wanted)


@pytest.fixture(scope="module")
def gpu(node):
    """One shared GPU, with a pod of half of it as root and one of 2000 MiB as a user."""
    node.offer_gpus(4)
    node.helm(VALUES)
    reservation = node.place_first(half := node.workload(gpu_fraction="0.5", mps="true"))
    small = node.place(node.workload(1000, gpu_memory="2000", mps="true", **OWN_SHM), reservation)
    node.running(half, small)
    yield types.SimpleNamespace(reservation=reservation, half=half, small=small)
    node.uninstall()


def test_two_pods_share_one_daemon(node, gpu):
    for pod, share in ((gpu.half, "0=7680M 50"), (gpu.small, "0=2000M 13")):
        output = node.sh(pod, f"{SHARE}; cuinit; env -i $(which cuinit)")
        assert output.splitlines() == [share, "805", "805"]
    ceiling(node, gpu.reservation, 7680, 50)
    status = node.wait(gpu.reservation, lambda status: len(status["tenants"]) == 2)
    assert sorted(tenant["share"]["memory_mib"] for tenant in status["tenants"]) == [2000, 7680]
    table = node.sh(gpu.reservation, f"mps-agent status {group_of(gpu.reservation)} || true")
    assert f"default/{gpu.small['metadata']['name']}" in table


def test_each_option_arrives_in_the_container(node, gpu):
    asked = {"processes": "4", "priority": "below-normal", "thread-limit": "false"}
    asked = {f"mps-agent.io/{key}": text for key, text in asked.items()}
    pod = node.place(node.workload(gpu_memory="4000", mps="true", **asked), gpu.reservation)
    node.running(pod)
    told = "echo $CUDA_MPS_CLIENT_PRIORITY $GPU_SHARE_MIB $GPU_SHARE_FRACTION"
    assert node.sh(pod, f"{SHARE}; {told}; cuinit").split() == [
        "0=1000M",
        "1",
        "1000",
        "0.0325",
        "805",
    ]
    assert node.sh(gpu.half, told) == "7680 0.4000"
    tenants = ceiling(node, gpu.reservation, 7680, None)["tenants"]
    assert [t["share"]["memory_mib"] for t in tenants if t["processes"] == 4] == [4000]
    with pytest.raises(Refused, match="cannot change"):
        node.patch(pod, annotations={"mps-agent.io/processes": "1"})
    node.delete(pod, grace=1)
    ceiling(node, gpu.reservation, 7680, 50)


def test_the_image_has_no_compiler_and_nothing_of_nvidias(node, gpu):
    search = (
        "find / -xdev -name 'nvidia-cuda-mps*' -o -name 'libcuda*' -o -name gcc -type f -o -name cc"
    )
    assert node.sh(gpu.half, search) == ""
    assert node.sh(gpu.half, "find /opt/mps-agent -name 'reserve.*.pyc'") != ""


def test_tenants_hear_what_this_driver_lacks(node, gpu):
    assert "550" in eventually(lambda: node.events(gpu.small, "MpsNeedsSharedShm"))[0]
    assert node.events(gpu.half, "MpsNeedsSharedShm") == []
    eventually(
        lambda: node.events(gpu.small, "MpsUidMustWait") + node.events(gpu.half, "MpsUidMustWait")
    )


def test_the_ceiling_follows_tenants(node, gpu):
    large = node.workload(gpu_fraction="0.75", mps="true", gpu_fraction_container_name="warm")
    script = f"{SHARE}; cuinit"
    large["spec"]["initContainers"] = [
        {"name": "warm", "image": IMAGE, "command": ["sh", "-c", script]}
    ]
    node.running(node.place(node.with_driver(large), gpu.reservation))
    assert node.logs(large, "warm").split() == ["0=11520M", "75", "805"]
    ceiling(node, gpu.reservation, 11520, 75)
    node.delete(large)
    ceiling(node, gpu.reservation, 7680, 50)


def replace_the_daemon(node, reservation):
    old = node.status(reservation)["daemon_pid"]
    node.box.inside("kill", "-KILL", old)
    return node.wait(reservation, lambda s: s["daemon_pid"] != old and s["limits_verified_at"])


def test_a_running_tenant_reaches_the_new_daemon(node, gpu):
    replace_the_daemon(node, gpu.reservation)
    assert node.sh(gpu.small, "cuinit") == "805"


@pytest.mark.parametrize("signal", ["-KILL", "-STOP"])
def test_the_agents_end_leaves_container_and_daemon(node, gpu, signal):
    old, containers = replace_the_daemon(node, gpu.reservation), node.restarts(gpu.reservation)
    node.box.inside("kill", signal, old["agent_pid"])
    new = node.wait(
        gpu.reservation, lambda s: s["agent_pid"] != old["agent_pid"] and s["limits_verified_at"]
    )
    assert new["daemon_pid"] == old["daemon_pid"]
    assert new["restarts"] == old["restarts"] > 0
    assert node.restarts(gpu.reservation) == containers
    assert node.sh(gpu.small, "cuinit") == "805"
    eventually(lambda: node.events(gpu.reservation, "MpsAgentRestarted"))


def test_a_running_tenant_outlasts_the_reservations_container(node, gpu):
    old, containers = node.status(gpu.reservation), node.restarts(gpu.reservation)
    node.box.inside("kill", "-KILL", node.parent_of(old["agent_pid"]))
    node.until_restarted(gpu.reservation, more_than=containers)
    node.wait(
        gpu.reservation, lambda s: s["daemon_pid"] != old["daemon_pid"] and s["limits_verified_at"]
    )
    assert node.sh(gpu.small, "cuinit") == "805"
    assert node.restarts(gpu.small) == 0


def test_neither_the_oom_killer_nor_a_drain_takes_a_reservation_early(node, gpu):
    # The sandbox may not lower a score, so this reads what the kubelet asks of the runtime.
    def oom_score(pod):
        container = node.get(pod)["status"]["containerStatuses"][0]["containerID"].split("//")[1]
        info = node.box.inside("ctr", "-n", "k8s.io", "containers", "info", container).stdout
        metadata = json.loads(info)["Extensions"]["io.cri-containerd.container.metadata"]["value"]
        config = json.loads(base64.b64decode(metadata))["Metadata"]["Config"]
        return config["linux"]["resources"]["oom_score_adj"]

    node.until(gpu.reservation, lambda pod: pod["status"]["containerStatuses"][0]["ready"])
    assert oom_score(gpu.reservation) == -997 < 900 < oom_score(gpu.half)
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction"}
    eviction["metadata"] = {"name": gpu.reservation["metadata"]["name"]}
    with pytest.raises(Refused, match="disruption budget"):
        node.call("POST", f"{node.path(gpu.reservation)}/eviction", eviction)


def test_the_runbooks_drain_is_not_refused(node, gpu):
    (drain,) = re.findall(r"^kubectl (drain .*)", (REPO / "docs/runbook.md").read_text(), re.M)
    plan = node.kubectl(*shlex.split(drain.replace("NODE", "node1")), "--dry-run=client")
    assert gpu.reservation["metadata"]["name"] in plan


def test_a_pod_without_mps_binds_while_mps_is_broken(node, gpu):
    control = node.driver / "bin/nvidia-cuda-mps-control"
    shutil.move(control, node.driver)
    try:
        broken = node.reserve()
        assert node.annotations(broken)["mps-agent.io/state"] == "down"
        pod = node.place(node.workload(gpu_fraction="0.5"), broken)
        node.running(pod)
    finally:
        shutil.move(node.driver / control.name, control)
    assert node.annotations(pod) == {"gpu-fraction": "0.5"}
    assert node.sh(pod, "env | grep MPS; cuinit") == "100"
    node.delete(pod)
    node.delete(broken)


def test_beside_hami_pods_without_mps_get_its_limit(node, gpu):
    node.helm("hami.enabled=true")
    other = node.reserve()
    memory = node.place(node.workload(gpu_memory="4096"), other)
    fraction = node.place(node.workload(gpu_fraction="0.27"), other)
    both = node.create(node.workload(gpu_fraction="0.1", gpu_fraction_num_devices="2"))
    for group in map(group_of, (other, gpu.reservation)):
        node.patch(both, labels={f"runai-gpu-group/{group}": group})
    node.bind(both)
    mps = node.place(node.workload(gpu_fraction="0.1", mps="true"), other)
    for pod, limit in ((memory, "4096m"), (fraction, "4147m"), (both, "1536m"), (mps, None)):
        node.running(pod)
        seen = node.sh(pod, "echo $CUDA_DEVICE_MEMORY_LIMIT $GPU_MEMORY_LIMIT").split()
        opt_out = node.annotations(pod).get("kai-resource-isolator.io/inject")
        assert (seen, opt_out) == (([limit] * 2, None) if limit else ([], "false"))
        node.delete(pod)
    node.delete(other)
    node.helm(VALUES)


@pytest.mark.spends
def test_tenants_outlast_upgrade_and_uninstall_and_their_deletion_leaves_nothing(node, gpu):
    def certificate():
        secret = node.call("GET", "/api/v1/namespaces/mps-agent/secrets/mps-agent-webhook")
        return secret["data"]

    before, daemon = certificate(), node.status(gpu.reservation)["daemon_pid"]
    node.helm("tenants.threadLimit=false", "webhook.replicas=1", "enforcement.graceSeconds=7")
    node.patch(gpu.reservation, annotations={"touched": "so that the kubelet looks now"})
    changes = eventually(lambda: node.events(gpu.reservation, "MpsSettingsChanged"), None, 120)
    assert "to 7" in changes[0]
    assert "(old " not in node.mps("status", group_of(gpu.reservation)).stdout
    assert certificate() == before
    node.box.inside("helm", "uninstall", "-n", "mps-agent", "mps-agent")
    assert node.sh(gpu.half, "cuinit") == "805"
    assert (node.status(gpu.reservation)["daemon_pid"], node.restarts(gpu.half)) == (daemon, 0)

    group = group_of(gpu.reservation)
    logs = node.box.files.glob(f"var/log/pods/*{gpu.reservation['metadata']['name']}*/*/*.log")
    with max(logs).open() as log:  # the kubelet removes it with the pod
        for pod in (gpu.half, gpu.small, gpu.reservation):
            node.delete(pod)
        eventually(lambda: not (node.root / group).exists(), log.read, timeout=60)
    eventually(lambda: "nvidia-cuda" not in node.box.inside("ps", "-eo", "comm").stdout, pause=0.2)
    assert json.loads(node.kubectl("get", "pods", "-n", KAI, "-o", "json"))["items"] == []
