"""Cards and drivers that differ from a healthy T4, as the NVML stand-in plays them."""

import os
from pathlib import Path
from uuid import uuid4

import psutil
import pytest

from mps_agent.linux.cgroups import parse_placement, pod_cgroup
from mps_agent.model.gpu import least_threads
from mps_agent.model.limits import Limits
from mps_agent.rundir.gate import gate_blocker
from tests.testbed.cluster import reservation_pod
from tests.testbed.rig import uuid
from tests.testbed.shared_gpu import Shared
from tests.testbed.waiting import eventually

NOT_SUPPORTED, GPU_IS_LOST, UNKNOWN_ERROR = "3", "15", "999"
UUID = "run.ai/reserve_for_gpu_index"


def with_ten_sms(rig):
    rig.gpus("16384 9 0 A small GPU")  # with 128 cores to an SM, as an A16
    (rig.nvml / "cores").write_text("1280")


@pytest.mark.parametrize("setting", [None, 65536])
def test_a_gpu_without_memory_of_its_own_shares_the_systems(rig, cluster, setting):
    (rig.nvml / "fail-memory").write_text(NOT_SUPPORTED)
    pod = cluster.create(reservation_pod(str(uuid4())))
    cluster.reserve(rig, pod, *([f"--gpu-memory={setting}M"] if setting else []))
    found = cluster.annotated(pod, "ready")
    total = setting or psutil.virtual_memory().total >> 20
    assert (found[UUID], found["mps-agent.io/gpu-memory-mib"]) == (uuid(0), str(total))


@pytest.mark.parametrize("trouble", ["fail-memory", "hang-memory"])
def test_the_handshake_needs_nothing_but_the_uuid(rig, cluster, trouble):
    (rig.nvml / trouble).write_text(UNKNOWN_ERROR)
    pod = cluster.create(reservation_pod(str(uuid4())))
    cluster.reserve(rig, pod)
    found = cluster.annotated(pod, "down")
    assert (found[UUID], found["mps-agent.io/reason-code"]) == (uuid(0), "GpuUnhealthy")
    (rig.nvml / trouble).unlink()
    assert cluster.annotated(pod, "ready")["mps-agent.io/gpu-memory-mib"] == "15360"


def test_a_lost_gpu_takes_no_tenants_and_comes_back_by_itself(rig, cluster, token):
    group = Shared(rig, cluster, token)
    pod = group.join(1000, 10)
    before = group.ceiling(1000, 10)
    (rig.nvml / "fail-gpu0").write_text(GPU_IS_LOST)
    status = rig.wait("degraded", group.name, reason="GPU is lost")
    assert status["reason_code"] == "GpuUnhealthy"
    assert "GPU is lost" in gate_blocker(rig.pipe(group.name), Limits(1000, 10))
    assert "GPU is lost" in eventually(lambda: cluster.events(pod, "MpsGpuUnhealthy"))[0]
    (rig.nvml / "fail-gpu0").unlink()
    assert rig.wait("ready", group.name)["daemon_pid"] == before["daemon_pid"]


@pytest.mark.parametrize("words", [[], ["--gpu", "0,1"], ["--gpu", f"{uuid(0)},{uuid(1)}"]])
def test_a_gpu_that_is_missing_at_the_start_joins_when_it_comes(rig, words):
    rig.run(*words)
    first = rig.status()["daemon_pid"]
    rig.gpus(2)
    assert rig.wait("ready", "gpu1")["gpu"]["uuid"] == uuid(1)
    assert rig.status()["daemon_pid"] == first


def test_a_gpu_that_comes_before_another_on_the_bus_does_not_take_its_group(rig):
    rig.keep_gpus(1)
    rig.run()
    rig.keep_gpus(0, 1)
    assert rig.wait("ready", "gpu2")["gpu"]["uuid"] == uuid(0)
    assert rig.wait("ready", "gpu0")["gpu"]["uuid"] == uuid(1)


def test_a_selected_number_that_has_passed_to_no_gpu_is_named(rig):
    rig.keep_gpus(1)
    agent = rig.run("--gpu=0,1")
    rig.keep_gpus(0, 1)
    agent.says("no GPU has the number 1 here")
    assert rig.status()["gpu"]["uuid"] == uuid(1)


@pytest.mark.parametrize(("sms", "least"), [(10, 20), (40, 5), (108, 2), (1, 100), (None, 1)])
def test_the_least_share_is_worth_two_sms(sms, least):
    assert least_threads(sms) == least


def test_an_explicit_share_of_too_few_sms_is_kept_with_a_message(rig):
    with_ten_sms(rig)
    message = "10% of this GPU's 10 SMs is less than 2 SMs"
    rig.run("--thread-percentage=10").says(message)
    assert rig.defaults() == ["10.0"]
    assert message in rig.cli("doctor").stdout
    assert message in rig.cli("exec", "gpu0", "--", "true").stderr
    assert "SMs" not in rig.cli("limits", "gpu0", "--thread-percentage=20").stderr
    assert message in rig.cli("limits", "gpu0", "--thread-percentage=10").stderr


def test_a_derived_share_is_raised_to_two_sms(rig, cluster, token):
    with_ten_sms(rig)
    group = Shared(rig, cluster, token)
    assert cluster.annotated(group.pod, "ready")["mps-agent.io/gpu-sms"] == "10"
    group.join(1638, 20, gpu_memory=None, gpu_fraction="0.1")
    group.ceiling(1638, 20)


@pytest.mark.parametrize(
    ("words", "half", "shortfall"),
    [([], 7680, 450), (["--headroom=auto"], 7423, 0), (["--headroom=1G"], 7168, 0)],
)
def test_shares_of_a_whole_t4_fit_only_with_a_headroom(rig, cluster, token, words, half, shortfall):
    (rig.nvml / "reserved").write_text("450")
    group = Shared(rig, cluster, token, *words)
    for _ in range(2):
        group.join(7680, 50, gpu_memory=None, gpu_fraction="0.5")
    group.wait(lambda status: len(status["tenants"]) == 2)
    status = group.ceiling(half, 50)
    assert (status["gpu"]["usable_mib"], status["shortfall_mib"]) == (14910, shortfall)
    shown = " ".join(rig.cli("status", group.name).stdout.split())
    assert "14910M usable" in shown
    assert ("by 450 MiB" in shown) == bool(shortfall)


def test_a_driver_without_memory_limits_is_closed_for_a_share_of_memory(rig):
    (rig.nvml / "driver").write_text("470")
    rig.run("--thread-percentage=50")
    assert gate_blocker(rig.pipe(), Limits(None, 25)) is None
    assert "has no MPS memory limits" in gate_blocker(rig.pipe(), Limits(1000, 25))
    refused = rig.cli("exec", "gpu0", "--memory-limit=1G", "--", "true")
    assert refused.returncode != 0
    assert "has no MPS memory limits" in refused.stderr
    rig.cli("limits", "gpu0", "--memory-limit=1G")
    assert rig.wait("degraded")["reason_code"] == "NoMemoryLimits"
    assert "has no MPS memory limits" in rig.cli("exec", "gpu0", "--", "true").stderr


@pytest.mark.parametrize(
    "layout",
    [
        "kubepods/burstable/pod{uid}/{id}",
        "kubepods.slice/kubepods-pod{uid_}.slice/cri-containerd-{id}.scope",
        "system.slice/containerd.service/kubepods-burstable-pod{uid_}.slice:cri-containerd:{id}",
        "docker/0123/pods/pod{uid}/{id}",
    ],
)
def test_a_pods_cgroup_is_found_wherever_accounting_knows_it(tmp_path, layout):
    uid, container = str(uuid4()), os.urandom(32).hex()
    below = Path(layout.format(uid=uid, uid_=uid.replace("-", "_"), id=container))
    (tmp_path / below).mkdir(parents=True)
    (tmp_path / "cgroup.controllers").touch()
    assert parse_placement(f"0::/{below}").container_id == container
    # With systemd's names under the cgroupfs driver, pod and container are one level.
    assert pod_cgroup(tmp_path, uid) == tmp_path / (below if ":" in layout else below.parent)
