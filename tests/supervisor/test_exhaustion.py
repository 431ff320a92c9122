"""Shortages end, and peers or other users cannot cause them. On NVIDIA's real daemon."""

import contextlib
import os
import resource
import socket
import subprocess
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP
from uuid import uuid4

import psutil
import pytest

from tests.testbed import parts
from tests.testbed.cgroups import scratch_cgroup
from tests.testbed.cluster import free_port
from tests.testbed.metrics import scrape, values
from tests.testbed.rig import AS_NOBODY, nest
from tests.testbed.waiting import alive, eventually

LIMIT = "--memory-limit=900M"


@contextlib.contextmanager
def soft_limit(pid, kind, value):
    before = resource.prlimit(pid, kind)
    resource.prlimit(pid, kind, (value, before[1]))
    yield
    resource.prlimit(pid, kind, before)


def no_descriptors(rig, pid):
    return soft_limit(pid, resource.RLIMIT_NOFILE, 3)


def no_memory(rig, pid):
    """Leave no room for the stack of a new thread or process."""
    parts.require_confinement()
    return soft_limit(pid, resource.RLIMIT_AS, psutil.Process(pid).memory_info().vms // 2)


@contextlib.contextmanager
def no_pids(rig, pid):
    with scratch_cgroup("pids") as cgroup:
        (cgroup / "pids.max").write_text("1")
        (cgroup / "cgroup.procs").write_text(str(pid))
        yield


@contextlib.contextmanager
def no_inodes(rig, pid):
    (spare := rig.root / ".filler").mkdir()
    with contextlib.suppress(OSError):
        for number in range(1000):
            (spare / str(number)).touch()
    assert os.statvfs(rig.root).f_ffree <= 1
    yield
    subprocess.run(["mount", "-o", "remount,nr_inodes=1000", rig.root], check=True)


@pytest.mark.confined
@pytest.mark.parametrize("shortage", [no_descriptors, no_pids, no_memory, no_inodes])
def test_a_daemon_that_dies_during_a_shortage_is_replaced_when_it_ends(rig, shortage):
    if shortage is no_inodes:
        rig.small_root("nr_inodes=60")
    agent = rig.run(LIMIT)
    old = rig.heartbeats(1)
    with shortage(rig, agent.pid):
        os.kill(old["daemon_pid"], SIGKILL)
        eventually(lambda: not psutil.pid_exists(old["daemon_pid"]))
        agent.says(" warning ")
    rig.replaced(old)
    rig.wait(until=lambda status: status["usage_known"])
    assert rig.defaults() == ["900M", "100.0"]
    assert "internal error" not in agent.output
    assert rig.cli("restart", "gpu0").returncode == 0


@pytest.mark.confined
def test_samples_resume_after_a_thread_ran_out_of_memory_as_it_started(rig):
    agent = rig.run(LIMIT)
    rig.heartbeats(1)
    with no_memory(rig, agent.pid):
        rig.wait(until=lambda status: not status["usage_known"])
    rig.wait("ready", until=lambda status: status["usage_known"])


def test_a_shortage_loses_neither_a_server_nor_its_clients(sim):
    agent = sim.run(LIMIT)
    client = sim.client()
    old = sim.wait(until=lambda status: status["clients"])
    with no_descriptors(sim, agent.pid):
        os.kill(old["daemon_pid"], SIGKILL)
        agent.says("Too many open files")
    sim.replaced(old, state="degraded", reason=f"kept for 1 client (pid {client.pid})")
    assert client.poll() is None
    client.stop()
    eventually(lambda: not alive(old["servers"][0]["pid"]))


def has_accepted_all(port):
    return (
        f"0100007F:{port:04X} 00000000:0000 0A 00000000:00000000"
        in Path("/proc/net/tcp").read_text()
    )


@pytest.mark.parametrize("listener", ["metrics", "agent.sock"])
def test_idle_connections_keep_neither_a_daemon_nor_a_caller_out(rig, listener):
    port = free_port()
    words = LIMIT, f"--metrics-port={port}", "--address=127.0.0.1"
    agent = rig.run(*words, prefix=["prlimit", "--nofile=256"])
    family, address = socket.AF_INET, ("127.0.0.1", port)
    if listener == "agent.sock":
        family, address = (
            socket.AF_UNIX,
            str(eventually(lambda: next(rig.root.glob("*/*.sock"), 0))),
        )
    with contextlib.ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(socket.socket(family)).connect(address)
            eventually(lambda: has_accepted_all(port), pause=0.001)  # or the kernel slows us down
        assert values(scrape(port), "state", state="ready") == [1]
        assert rig.cli("ctl", "gpu0", "get_default_client_priority").stdout == "0\n"
        assert psutil.Process(agent.pid).num_fds() < 128
        rig.replaced(rig.signal_daemon(SIGKILL))
    assert "Too many open files" not in agent.output


def test_a_scrape_request_without_end_is_cut_off(rig):
    port = free_port()
    rig.run(f"--metrics-port={port}", "--address=127.0.0.1")
    with socket.create_connection(("127.0.0.1", port), 30) as peer, pytest.raises(ConnectionError):
        for _ in range(10_000):
            peer.sendall(b"X-Filler: " + b"x" * 4000 + b"\r\n")


def test_no_file_of_the_daemons_is_open_to_other_users(real):
    parts.need_root()
    real.run(LIMIT)
    find = "find", real.root, "-writable", "(", "-type", "f", "-o", "-type", "d", ")"
    assert subprocess.check_output([*AS_NOBODY, *find], text=True, cwd="/") == ""
    assert (real.cuinit(uid=1000), real.status()["restarts"]) == (805, 0)


def test_the_sweep_survives_a_deep_tree(rig, cluster):
    rig.pipe(group := str(uuid4())).mkdir(parents=True)
    (shm := rig.root / group / "shm").mkdir()
    nest(shm, 3000)
    env = {"KUBECONFIG": str(cluster.admin)}
    rig.start("node", f"--port={free_port()}", "--address=127.0.0.1", env=env).says("removed group")
    assert list(rig.root.iterdir()) == []


def test_a_start_on_a_full_disk_is_not_undone_by_the_next_agent(rig):
    rig.small_root("size=1m")
    agent = rig.run(LIMIT)
    rig.cli("stop", "gpu0", check=True)
    agent.send_signal(SIGSTOP)
    subprocess.run(["cp", "/dev/zero", rig.root / "filler"], capture_output=True)
    agent.send_signal(SIGCONT)
    assert "will not outlast the agent" in rig.cli("start", "gpu0").stderr
    agent.stop(SIGKILL)
    (rig.root / "filler").unlink()
    rig.run(LIMIT)
    assert rig.defaults() == ["900M", "100.0"]


def test_a_program_that_could_not_load_is_asked_about_its_flags_again(rig):
    parts.need_root()
    short = rig.dir / "short"
    short.touch()
    failing = f"[ -e {short} ] && echo failed to map segment from shared object && exit 127"
    rig.program("nvidia-cuda-mps-control", f'{failing}\nexec {rig.control_program[0]} "$@"')
    rig.start("run", "--no-start-server", LIMIT)
    rig.wait("down", reason="failed to map segment")
    short.unlink()
    assert rig.wait("ready")["multi_user"] is False


@pytest.mark.parametrize("end", ["exit 127", "kill -KILL $$"])
def test_two_attempts_that_fail_alike_prove_no_flag(rig, end):
    """A daemon that is given a flag which it does not know would never start."""
    parts.need_root()
    is_hit = '[ "$CUDA_MPS_LOG_DIRECTORY" = /dev/null/none ] && [ "${2:--M}" = -M ]'
    failing = f"{is_hit} && echo out of memory && {end}"
    rig.program("nvidia-cuda-mps-control", f'{failing}\nexec {rig.control_program[0]} "$@"')
    rig.run(LIMIT)
    assert rig.status()["multi_user"] is False
