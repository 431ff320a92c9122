"""A group keeps its GPU and its one agent, and a stranger is never taken for ours."""

import shutil
import subprocess
from signal import SIGCONT, SIGHUP, SIGKILL, SIGSTOP

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from mps_agent.nvml.inventory import renumber
from tests.testbed import parts
from tests.testbed.rig import uuid
from tests.testbed.values import T4
from tests.testbed.waiting import alive, eventually

LIMIT = "--memory-limit=900M"
QUIET = "run", "--no-start-server", LIMIT


def pause(agent):
    agent.send_signal(SIGSTOP)
    eventually(lambda: psutil.Process(agent.pid).status() == "stopped")


@pytest.mark.parametrize("way", ["default", "release's files", "--gpu", "config"])
def test_groups_keep_their_gpus_when_one_disappears(rig, way):
    (rig.dir / "config.toml").write_text(
        '[gpu.0]\ngroup = "zero"\n[gpu.1]\ngroup = "one"\n[gpu.2]\nthread_percentage = 20'
    )
    words = {"--gpu": ["--gpu=0,1,2"], "config": ["--config", rig.dir / "config.toml"]}.get(way, [])
    first, *others = ["zero", "one", "gpu2"] if way == "config" else ["gpu0", "gpu1", "gpu2"]
    rig.gpus(3)
    agent = rig.start(*QUIET, *words)
    before = [rig.wait("ready", name) for name in others]
    eventually(lambda: len(list(rig.root.glob("*/gpu.json"))) == 3)
    agent.stop(SIGKILL)
    if way == "release's files":
        for path in rig.root.glob("*/gpu.json"):
            path.unlink()

    rig.keep_gpus(1, 2)
    agent = rig.start(*QUIET, *words)
    for name in others:
        rig.wait("ready", name)
    agent.send_signal(SIGHUP)
    agent.says("reloaded the configuration")
    after = [rig.heartbeats(1, name) for name in others]

    def kept(status):
        return status["state"], status["daemon_pid"], status["gpu"]["uuid"], status["limits"]

    assert list(map(kept, after)) == list(map(kept, before))
    assert rig.wait("degraded", first)["reason_code"] == "GpuUnhealthy"  # its daemon ran on


def test_a_new_gpu_does_not_move_into_a_lost_ones_directory(rig):
    rig.gpus(2)
    agent = rig.run(LIMIT)
    rig.wait("ready", "gpu1")
    agent.stop()
    rig.keep_gpus(7, 1)
    rig.start(*QUIET)
    assert rig.wait("ready", "gpu2")["gpu"]["uuid"] == uuid(7)
    assert rig.wait("ready", "gpu1")["gpu"]["uuid"] == uuid(1)
    assert rig.status()["gpu"]["uuid"] == uuid(0)


def test_a_name_does_not_pass_to_another_gpu_while_it_is_mounted(rig):
    parts.need_root()
    rig.gpus(2)
    rig.run("--gpu=0").stop()
    script = f"mount --bind {rig.pipe()} {rig.dir}/bin && echo mounted && exec sleep 600"
    rig.spawn("unshare", "--mount", "sh", "-c", script).says("mounted")
    result = rig.cli("run", "--gpu=1", "--group=gpu0")
    assert result.returncode == 1
    assert f"is for {uuid(0)}" in result.stderr


@given(st.lists(st.lists(st.integers(0, 6), unique=True), max_size=6))
def test_through_any_changes_of_the_bus_a_number_names_one_gpu(buses):
    numbers = {}
    for bus in buses:
        gpus = [replace(T4, index=index, uuid=uuid(card)) for index, card in enumerate(bus)]
        numbered = renumber(gpus, numbers, len(gpus))
        assert sorted(gpu.uuid for gpu in numbered) == sorted(gpu.uuid for gpu in gpus)
        for gpu in numbered:
            assert numbers.setdefault(gpu.uuid, gpu.index) == gpu.index
        assert len(set(numbers.values())) == len(numbers)


@pytest.mark.parametrize(
    "mount", ["mount -t tmpfs x {root}", "mount --bind {other} {root}", "file"]
)
def test_a_process_with_a_deleted_file_at_our_logs_path_is_never_signalled(rig, mount):
    parts.need_root()
    rig.run().stop()
    log, other = rig.root / "gpu0/log/control.log", rig.dir / "other"
    other.mkdir()
    setup = f"{mount.format(root=rig.root, other=other)} && mkdir -p {log.parent}"
    setup += f" && exec >>{log} && rm {log}"
    if mount == "file":
        setup = f"touch {other}/f && mount --bind {other}/f {log} && exec >>{log} && rm {other}/f"
    env = {"CUDA_MPS_PIPE_DIRECTORY": str(rig.pipe()), "CUDA_VISIBLE_DEVICES": uuid(0)}
    script = f"{setup} && echo in place >&2 && exec sleep 600"
    impostor = rig.spawn("unshare", "--mount", "sh", "-c", script, env=env, start_new_session=True)
    impostor.says("in place")
    agent = rig.run(LIMIT)
    assert rig.status()["daemon_pid"] != impostor.pid
    agent.stop()
    rig.cli("reap", "--force", check=True)
    assert impostor.poll() is None


def test_a_paused_agent_keeps_its_group_though_its_lock_file_is_deleted(rig):
    agent = rig.run(LIMIT)
    daemon = rig.status()["daemon_pid"]
    pause(agent)
    (rig.root / "gpu0/agent.lock").unlink()
    result = rig.cli("run", "--memory-limit=500M", timeout=20)
    assert result.returncode == 1
    assert "already supervises" in result.stderr
    assert "supervised; left alone" in rig.cli("reap", "--force").stdout
    agent.send_signal(SIGCONT)
    assert rig.heartbeats(2)["daemon_pid"] == daemon


def paused_without_its_files(rig):
    """Return a paused agent whose locked files are all deleted, and its daemon's pid."""
    agent = rig.run(LIMIT)
    daemon = rig.heartbeats(1)["daemon_pid"]
    pause(agent)
    for name in ("agent.lock", "status.json", "pipe/ceiling.json"):
        (rig.root / "gpu0" / name).unlink()
    return agent, daemon


def test_an_agent_whose_every_file_was_deleted_yields_to_the_next(rig):
    first, daemon = paused_without_its_files(rig)
    second = rig.run("--memory-limit=500M")
    first.send_signal(SIGCONT)
    first.says("already supervises")
    rig.heartbeats(2)
    assert rig.defaults() == ["500M", "100.0"]
    assert "had drifted" not in first.output

    second.stop(SIGKILL)
    assert (
        rig.wait("ready", until=lambda s: s["limits"]["memory_mib"] == 900)["daemon_pid"] == daemon
    )


def test_an_agent_that_has_lost_its_group_ends_without_the_other_agents_daemon(rig):
    first, daemon = paused_without_its_files(rig)
    rig.run(LIMIT)
    first.terminate()
    assert (first.stop(SIGCONT), alive(daemon)) == (0, True)


def test_a_process_cannot_forge_its_uid_through_its_name(rig):
    parts.need_root()
    forged = shutil.copy(shutil.which("sleep"), rig.dir / "Uid:\t0\t0\t0")
    process = rig.spawn(forged, 600, user=4321, stderr=subprocess.STDOUT)
    rig.gpu_processes(f"0 mps {process.pid} 100 0")
    rig.run()
    assert rig.wait(until=lambda status: status["clients"])["clients"][0]["user"] == "4321"
    env = {"CUDA_MPS_PIPE_DIRECTORY": str(rig.pipe())}
    client = rig.spawn(forged, 600, user=4321, env=env)
    assert "root-client" not in rig.cli("doctor", "--pid", client.pid).stdout
