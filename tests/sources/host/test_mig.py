"""MIG instances as groups, on NVIDIA's daemon and the NVML stand-in."""

import asyncio
import json
import signal
from unittest.mock import AsyncMock, call

import psutil
import pytest

from mps_agent.k8s.pod import Metadata
from mps_agent.linux import gpu_nodes
from mps_agent.model.gpu import Gpu, MigInstance
from mps_agent.model.settings import NodeAgentSettings
from mps_agent.tenancy.gpu_access import DeviceList, MigAccess
from tests.testbed.rig import A100_IN_MIG_MODE, mig_uuid, uuid, write_mig_layout
from tests.testbed.waiting import alive, eventually


@pytest.fixture
def mixed(rig):
    """A T4, and an A100 with two instances that have a gap between their slots."""
    rig.gpus("15360 7 0 Tesla T4", A100_IN_MIG_MODE)
    write_mig_layout(rig.nvml, 1, {1: 3, 5: 1})
    return rig


def groups(rig):
    return {each["name"]: each for each in json.loads(rig.cli("status", "--json").stdout)["groups"]}


def test_each_instance_has_its_own_daemon_limits_and_processes(mixed):
    rig = mixed
    (config := rig.dir / "config.toml").write_text(
        f'mig = true\ncompute_mode = "exclusive"\n[gpu.1]\nmemory_limit = "50%"\n'
        f"[gpu.{mig_uuid(1, 5)}]\nthread_percentage = 40"
    )
    rig.run("--config", config)
    for name, gi, mib, sms in (("gpu1-mig1", 1, 7296, 42), ("gpu1-mig5", 5, 2432, 14)):
        status = rig.wait("ready", name)
        assert (status["limits"]["memory_mib"], status["gpu"]["sms"]) == (mib, sms)
        daemon = psutil.Process(status["daemon_pid"]).environ()
        assert daemon["CUDA_VISIBLE_DEVICES"] == mig_uuid(1, gi)
    assert rig.defaults("gpu1-mig5") == ["2G", "40.0"]
    assert sorted(path.name for path in rig.nvml.glob("mode-*")) == ["mode-0"]
    pid = rig.spawn("sleep", 600).pid
    rig.gpu_processes(f"6001 mps {pid} 700 -1")
    rig.wait(group="gpu1-mig5", until=lambda s: [c["memory_mib"] for c in s["clients"]] == [700])
    assert rig.status("gpu1-mig1")["clients"] == []
    lines = rig.cli("exec", "gpu1-mig5", "--print-env").stdout
    assert f"CUDA_VISIBLE_DEVICES={mig_uuid(1, 5)}" in lines
    assert "unsuitable-gpu" not in rig.cli("doctor").stdout


def test_an_xid_reaches_its_own_instance_and_the_cards_reaches_all(mixed):
    rig = mixed
    rig.run("--mig")
    rig.wait("ready", "gpu1-mig5")
    rig.heartbeats(1, "gpu1-mig1")
    (rig.nvml / "xids-1").write_text("31:5\n79\n")
    for name, expected in (("gpu1-mig1", ["79"]), ("gpu1-mig5", ["31", "79"])):
        rig.wait(group=name, reason="needs a reset")
        xids = [e["message"].split()[4].rstrip(";") for e in rig.events(name) if e["code"] == "Xid"]
        assert xids == expected
    assert rig.status()["state"] == "ready"


def test_a_changed_layout_is_followed_and_the_other_groups_run_on(mixed):
    rig = mixed
    agent = rig.run("--mig")
    kept, gone = rig.wait("ready", "gpu1-mig1"), rig.wait("ready", "gpu1-mig5")
    assert rig.cli("stop", "gpu1-mig5").returncode == 0  # a server keeps its instance in use
    write_mig_layout(rig.nvml, 1, {1: 3, 12: 2})  # in the slot of the one that has gone
    assert rig.wait("ready", "gpu1-mig12")["gpu"]["memory_mib"] == 9728
    eventually(
        lambda: set(groups(rig)) == {"gpu0", "gpu1-mig1", "gpu1-mig12"}, lambda: agent.output
    )
    assert not alive(gone["daemon_pid"])
    agent.stop(signal.SIGKILL)
    agent = rig.start("run", "--mig", "--no-start-server")
    rig.wait("ready", "gpu1-mig1", until=lambda s: s["agent_pid"] == agent.pid)
    assert rig.status("gpu1-mig1")["daemon_pid"] == kept["daemon_pid"]
    rig.gpus("15360 7 0 Tesla T4", "40960 8 0 NVIDIA A100")
    assert rig.wait("ready", "gpu1")["gpu"]["memory_mib"] == 40960
    eventually(lambda: set(groups(rig)) == {"gpu0", "gpu1"}, lambda: agent.output)


def test_without_the_flag_status_and_doctor_say_why_the_card_is_skipped(mixed):
    mixed.run()
    mixed.wait(until=lambda status: status["skipped_gpus"])
    for command in ("status", "doctor"):
        said = " ".join(mixed.cli(command).stdout.split())
        assert "GPU 1 (NVIDIA A100) is in MIG mode" in said
        assert "turn on the setting `mig`" in said
    assert set(groups(mixed)) == {"gpu0"}


def test_one_instance_can_be_selected_and_compute_instances_divide_their_memory(mixed):
    lines = (f"{ci} {mig_uuid(1, ci)} 2 {ci} 19968 14 1 3\n" for ci in range(3))
    (mixed.nvml / "mig-1").write_text("".join(lines))
    result = mixed.cli("run", "--check", "--gpu", mig_uuid(1, 2).lower(), "--memory-limit=100%")
    (line,) = result.stdout.splitlines()
    assert line.startswith("gpu1-mig2.2: MIG instance 2.2 of GPU 1") and "6656 MiB" in line


def test_without_nvidias_runtime_a_container_gets_the_instances_two_nodes(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_nodes, "CAPABILITIES", tmp_path)
    (instance := tmp_path / "gpu3/mig/gi5/ci0").mkdir(parents=True)
    for directory, minor in ((instance.parent, 453), (instance, 454)):
        (directory / "access").write_text(f"DeviceFileMinor: {minor}\nDeviceFileMode: 292\n")
    gpu = Gpu(
        0, mig_uuid(0, 5), "A100", 4864, None, (8, 0), minor=3, instance=MigInstance(uuid(0), 5)
    )
    devices = DeviceList(NodeAgentSettings(device_list_strategy="device-nodes"), False)
    caps = ["/dev/nvidia-caps/nvidia-cap453", "/dev/nvidia-caps/nvidia-cap454"]
    assert devices.access(gpu).nodes[:3] == ["/dev/nvidia3", *caps]


def test_an_instance_that_is_too_small_is_skipped_and_costs_no_other_anything(mixed):
    rig, words = mixed, ("--mig", "--memory-limit=8G")
    write_mig_layout(rig.nvml, 1, {1: 3})
    agent = rig.run(*words)
    rig.wait("ready", "gpu1-mig1")
    write_mig_layout(rig.nvml, 1, {1: 3, 5: 1, 2: 2})
    for _ in ("while it runs", "at the next start"):
        assert rig.wait("ready", "gpu1-mig2")["limits"]["memory_mib"] == 8192
        (why,) = rig.wait(until=lambda status: status["skipped_gpus"])["skipped_gpus"]
        assert "MIG instance 5 of GPU 1" in why
        assert set(groups(rig)) == {"gpu0", "gpu1-mig1", "gpu1-mig2"}
        assert agent.stop() == 0
        agent = rig.run(*words)


def test_a_named_gpu_that_has_gone_into_mig_mode_costs_the_other_nothing(mixed):
    mixed.run("--gpu=0", "--gpu=1")
    assert "MIG mode" in mixed.wait(until=lambda s: s["skipped_gpus"])["skipped_gpus"][0]


def test_the_need_of_a_reset_belongs_to_the_card(mixed):
    rig = mixed
    rig.run("--mig")
    rig.wait("ready", "gpu1-mig5")
    rig.heartbeats(2, "gpu1-mig5")
    (rig.nvml / "xids-1").write_text("48:5\n")
    rig.wait("degraded", "gpu1-mig1", reason="Xid 48")
    write_mig_layout(rig.nvml, 1, {1: 3, 2: 2})
    assert rig.wait("degraded", "gpu1-mig2", reason="Xid 48")["takes_work"] is False
    assert rig.status()["takes_work"]
    assert rig.cli("start", "gpu1-mig1").returncode == 0
    assert rig.wait("ready", "gpu1-mig2")["takes_work"]


def test_a_pod_makes_way_once_for_an_instance_that_it_cannot_open(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_nodes, "CAPABILITIES", tmp_path)
    monkeypatch.setattr(gpu_nodes, "MIG_NODES", tmp_path)
    api, pod = AsyncMock(), Metadata("agent", "mps-agent", "uid")

    def create(gi, opens):
        for minor, part in ((10 * gi, "."), (10 * gi + 1, "ci0")):
            (directory := tmp_path / f"gpu0/mig/gi{gi}" / part).mkdir(parents=True)
            (directory / "access").write_text(f"DeviceFileMinor: {minor}\nDeviceFileMode: 292\n")
            if opens:
                (tmp_path / f"nvidia-cap{minor}").touch()

    def evictions(access, looks):
        for _ in range(looks):
            asyncio.run(access.look())
        return api.evict.await_args_list

    first = MigAccess(api, lambda: pod)
    create(1, opens=False)
    assert evictions(first, 3) == []
    create(2, opens=True)
    assert evictions(first, 3) == []
    create(3, opens=False)
    assert evictions(first, 1) == []  # the layout may be half made
    assert evictions(first, 1) == [call(pod)]
    assert evictions(MigAccess(api, lambda: pod), 3) == [call(pod)]  # so there is no loop
