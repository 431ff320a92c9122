"""Every fault that needs no live server, on NVIDIA's real daemon."""

import fcntl
import json
import os
import shutil
import subprocess
from signal import SIGCONT, SIGINT, SIGKILL, SIGSTOP, SIGTERM

import psutil
import pytest

from tests.testbed import parts
from tests.testbed.waiting import alive, eventually

LIMITS = "--memory-limit", "2G", "--thread-percentage", "30"


def test_a_killed_daemon_is_replaced_in_the_same_pipe_directory(real):
    real.run(*LIMITS)
    inode = real.pipe().stat().st_ino
    status = real.replaced(real.signal_daemon(SIGKILL))
    assert (real.defaults(), status["restart_causes"]) == (["2G", "30.0"], {"died": 1})
    assert real.pipe().stat().st_ino == inode


def test_a_hung_daemon_is_replaced_and_delays_no_other(real):
    real.gpus(2)
    real.run(*LIMITS)
    real.wait("ready", "gpu1")
    hung = real.signal_daemon(SIGSTOP)
    real.wait("degraded", reason="does not answer")
    real.replaced(real.signal_daemon(SIGKILL, "gpu1"), "gpu1")
    assert real.status()["daemon_pid"] == hung["daemon_pid"]
    assert real.replaced(hung)["restart_causes"] == {"hung": 1}
    assert (real.defaults(), psutil.pid_exists(hung["daemon_pid"])) == (["2G", "30.0"], False)


@pytest.mark.parametrize("victim", ["gpu0/pipe/control", "gpu0/pipe", "gpu0/mps", "gpu0", ""])
def test_a_deleted_socket_or_directory_comes_back(real, victim):
    real.run(*LIMITS)
    old, path = real.status(), real.root / victim
    path.rename(real.dir / "doomed")  # at once, as the agent may repair it mid-way
    subprocess.run(["rm", "-r", real.dir / "doomed"], check=True)
    assert real.replaced(old)["restart_causes"] == {"unreachable": 1}
    assert (real.defaults(), alive(old["daemon_pid"])) == (["2G", "30.0"], False)
    eventually((real.root / "gpu0/agent.sock").exists)
    assert "already supervises" in real.cli("run").stderr


def test_the_agents_own_files_come_back_without_a_restart(rig):
    rig.run()
    eventually((rig.root / "gpu0/agent.sock").exists)
    paths = [rig.root / "gpu0" / name for name in ("agent.lock", "agent.sock", "status.json")]
    for path in paths:
        path.unlink()
    eventually(lambda: all(path.exists() for path in paths))
    assert rig.wait("ready")["restarts"] == 0


def test_being_turned_away_is_no_reason_to_restart(real):
    real.run()
    holder = real.hold_control_pipe()
    real.wait("degraded", reason="holds the control pipe")
    real.heartbeats(2)
    holder.stop()
    assert real.wait("ready")["restarts"] == 0


def test_a_pause_of_everything_is_no_reason_to_restart(real):
    """As in a frozen cgroup: each pause catches a probe in flight and outlasts its deadline."""
    agent = real.run()
    daemon = real.signal_daemon(SIGSTOP)["daemon_pid"]
    eventually(lambda: len(psutil.Process(agent.pid).children()) == 2)
    agent.send_signal(SIGSTOP)
    real.wait("unsupervised", reason="stale")
    agent.send_signal(SIGCONT)
    real.wait(until=lambda status: status["state"] != "unsupervised")
    os.kill(daemon, SIGCONT)
    assert real.heartbeats(2)["restarts"] == 0
    assert "does not answer" not in agent.output


def test_a_locked_control_lock_does_not_keep_the_daemon_out(real):
    (private := real.root / "gpu0/mps").mkdir(parents=True)
    with (private / "control_lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        real.run(*LIMITS)
    assert real.defaults() == ["2G", "30.0"]


def test_it_never_gives_up(real):
    agent = real.run(*LIMITS)
    control = real.bin / "nvidia-cuda-mps-control"
    control.rename(real.bin / "away")
    old = real.signal_daemon(SIGKILL)
    status = real.wait("down", reason="nvidia-cuda-mps-control was not found")
    assert (status["daemon_pid"], status["limits"]["memory_mib"]) == (None, None)
    (real.bin / "away").rename(control)
    assert real.replaced(old)["limits"] == old["limits"]
    assert agent.output.count("was not found") == 1


def test_an_idle_server_that_outlives_its_daemon_is_reaped(real):
    real.stuck_server()
    real.run(state="starting")
    old = real.wait(until=lambda status: status["servers"])
    real.signal_daemon(SIGKILL)
    eventually(lambda: not psutil.pid_exists(old["servers"][0]["pid"]))
    assert real.replaced(old, state=None)["restarts"] == 1


def test_an_orphan_is_kept_while_nvml_cannot_rule_out_clients(rig):
    rig.stuck_server()
    rig.run(state="starting")
    server = rig.wait(until=lambda status: status["servers"])["servers"][0]["pid"]
    (rig.nvml / "hang-processes").touch()
    rig.signal_daemon(SIGKILL)
    rig.wait("degraded", reason="NVML cannot say")
    rig.gpu_processes(f"0 mps {os.getpid()} -1 0")
    (rig.nvml / "hang-processes").unlink()
    status = rig.wait("degraded", reason=f"kept for 1 client (pid {os.getpid()})")
    assert (alive(server), status["clients"][0]["memory_mib"]) == (True, None)
    rig.gpu_processes()
    eventually(lambda: not psutil.pid_exists(server))


def test_a_gpu_that_hangs_at_start_delays_no_other(rig):
    rig.gpus(2)
    (rig.nvml / "hang-gpu1").touch()
    rig.run()
    assert not (rig.root / "gpu1").exists()
    (rig.nvml / "hang-gpu1").unlink()
    rig.wait("ready", "gpu1")


def test_a_full_disk_and_a_stuck_log_reader_do_not_stall_supervision(rig):
    parts.need_root()
    rig.root.mkdir()
    script = f'mount -t tmpfs -o size=256k,mode=755 tmpfs {rig.root} && exec "$@"'
    prefix = "unshare", "--mount", "sh", "-c", script, "-"
    reader, writer = os.pipe()
    os.write(writer, b"x" * fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ))
    agent = rig.start("run", "--no-start-server", *LIMITS, prefix=prefix, stderr=writer)
    rig.root = rig.dir.joinpath(f"/proc/{agent.pid}/root{rig.root}")
    old = rig.wait("ready")
    (rig.root / "gpu0/mps/nvidia-cuda-mps-control.pid").unlink()  # so its end frees no space
    subprocess.run(["cp", "/dev/zero", rig.root / "filler"], capture_output=True)
    os.kill(old["daemon_pid"], SIGKILL)
    eventually(
        lambda: not psutil.pid_exists(old["daemon_pid"]) and rig.defaults() == ["2G", "30.0"]
    )
    (rig.root / "filler").unlink()
    assert rig.replaced(old)["restarts"] == 1
    assert agent.stop() == 0
    os.close(reader), os.close(writer)


# Reaping


@pytest.mark.parametrize("number", [SIGTERM, SIGINT])
@pytest.mark.parametrize("condition", ["idle", "hung", "held", "server", "stubborn"])
def test_a_signal_leaves_nothing_behind(real, condition, number):
    if condition in ("server", "stubborn"):
        trap = "trap '' TERM;" if condition == "stubborn" else ""
        real.program("nvidia-cuda-mps-server", f"{trap} exec sleep 600")
        agent = real.run(state="starting")
        real.wait(until=lambda status: status["servers"])
    else:
        agent = real.run()
    spared = [real.hold_control_pipe().pid] if condition == "held" else []
    if condition in ("hung", "stubborn"):
        real.signal_daemon(SIGSTOP)
        eventually(lambda: len(psutil.Process(agent.pid).children()) == 2)  # a stuck front end
    family = psutil.Process(agent.pid).children(recursive=True)
    assert agent.stop(number) == 0
    assert [process for process in family if process.is_running()] == []  # zombies count
    assert [process for process in real.processes() if process.pid not in spared] == []
    assert not (real.pipe() / "control").exists()


def test_a_signal_while_the_driver_hangs_at_start(rig):
    (rig.nvml / "hang-init").touch()
    agent = rig.start("run")
    eventually(lambda: any("nvidia-ml" in m.path for m in psutil.Process(agent.pid).memory_maps()))
    assert (agent.stop(), rig.root.exists()) == (0, False)


def test_as_pid_1(real):
    parts.need_root()
    real.stuck_server()
    outer = real.run(state="starting", prefix=["unshare", "--pid", "--fork", "--mount-proc"])
    old = real.wait(until=lambda status: status["servers"])
    (agent,) = psutil.Process(outer.pid).children()
    daemon = eventually(lambda: [child for child in agent.children() if child.children()])[0]
    (server,) = daemon.children()
    daemon.kill()
    real.replaced(old, state=None)
    eventually(lambda: not server.is_running())
    agent.terminate()
    assert (outer.wait(30), real.processes()) == (0, [])


# Crash recovery


def test_a_second_agent_is_refused_and_takes_nothing(real):
    real.gpus(2)
    real.start("run", "--gpu", "1", "--no-start-server")
    before = real.wait("ready", "gpu1")
    result = real.cli("run")
    assert result.returncode == 1
    assert "already supervises group gpu1" in result.stderr
    assert [path.name for path in real.root.iterdir()] == ["gpu1"]
    assert real.wait("ready", "gpu1")["daemon_pid"] == before["daemon_pid"]


@pytest.mark.parametrize("record", ["kept", "lost"])
def test_the_next_agent_adopts_the_daemon(real, record):
    real.run(*LIMITS).stop(SIGKILL)
    old = real.wait("unsupervised")
    assert real.defaults() == ["2G", "30.0"]
    if record == "lost":
        (real.root / "gpu0/processes.json").unlink()
    agent = real.run("--memory-limit", "3G")
    assert (real.status()["daemon_pid"], real.defaults()) == (old["daemon_pid"], ["3G", "100.0"])
    real.replaced(real.signal_daemon(SIGKILL))
    assert (agent.stop(), real.processes()) == (0, [])


def test_a_front_end_that_outlives_its_agent_is_ended(rig):
    def front_ends():
        return [p for p in rig.processes() if p.pid not in (agent.pid, old["daemon_pid"])]

    agent = rig.run(*LIMITS)
    old = rig.signal_daemon(SIGSTOP)
    eventually(front_ends)[0].suspend()
    agent.stop(SIGKILL)
    os.kill(old["daemon_pid"], SIGCONT)
    agent = rig.run(*LIMITS)
    eventually(lambda: not front_ends())
    assert rig.status()["daemon_pid"] == old["daemon_pid"]


def test_a_daemon_whose_directory_went_with_its_agent_is_ended(real):
    real.run().stop(SIGKILL)
    old = real.status()
    shutil.rmtree(real.root)
    real.run()
    assert not alive(old["daemon_pid"])


def test_an_idle_daemon_for_another_gpu_gives_way(rig):
    rig.gpus(2)
    rig.run("--gpu", "0").stop(SIGKILL)
    old = rig.status()
    rig.run("--gpu", "1", "--group", "gpu0")
    new = rig.wait("ready", until=lambda status: status["gpu"]["uuid"] != old["gpu"]["uuid"])
    assert (alive(new["daemon_pid"]), alive(old["daemon_pid"])) == (True, False)


def test_a_bystander_that_has_the_daemons_pid_is_left_alone(real):
    real.run().stop(SIGKILL)
    daemon = real.signal_daemon(SIGKILL)["daemon_pid"]
    eventually(lambda: not alive(daemon))
    bystander = real.spawn("sleep", "600", start_new_session=True)
    path = real.root / "gpu0/processes.json"
    record = json.loads(path.read_text())
    record["daemon"]["pid"] = bystander.pid
    path.write_text(json.dumps(record | {"servers": [record["daemon"]]}))
    (real.root / "gpu0/mps/nvidia-cuda-mps-control.pid").write_text(str(bystander.pid))
    assert real.run().stop() == 0
    assert bystander.poll() is None


def test_someone_elses_daemon_is_left_alone(real):
    real.pipe().mkdir(parents=True)
    env = {"CUDA_MPS_PIPE_DIRECTORY": str(real.pipe())}
    stranger = real.spawn(*real.control_program, "-f", env=env, start_new_session=True)
    real.control()
    agent = real.run(*LIMITS, state="down")
    assert "did not start" in real.status()["reason"]
    agent.stop()
    assert (stranger.poll(), real.defaults()) == (None, ["100.0"])


def test_symlinks_in_the_daemons_directories_are_not_followed(real):
    victim = real.dir / "victim"
    victim.write_text("precious")
    for name in (
        "mps/control_lock",
        "mps/nvidia-cuda-mps-control.pid",
        "pipe/control",
        "pipe/ceiling.json",
        "pipe/.ceiling.json.new",
    ):
        (link := real.root / "gpu0" / name).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(victim)
    real.run().stop()
    assert victim.read_text() == "precious"


@pytest.mark.parametrize("driver", ["535", "550", "555"])
def test_a_root_tenant_cannot_end_the_daemon(make_rig, driver):
    parts.need_root()
    rig = make_rig(driver)
    rig.run(*LIMITS)
    before = rig.status()
    for command in ("quit", "quit -t 1"):
        log = rig.root / "gpu0/log/control.log"
        heard = log.read_text().count("quit")
        eventually(
            lambda command=command, log=log, heard=heard: (
                rig.front_end(f"{command}\n", as_tenant=True)
                and log.read_text().count("quit") > heard
            )
        )
    assert rig.heartbeats(2)["daemon_pid"] == before["daemon_pid"]
    assert sorted(path.name for path in rig.pipe().iterdir()) == ["ceiling.json", "control"]
    assert rig.cuinit() == 805


def test_an_agent_that_died_before_it_linked_the_socket_is_made_good(real):
    real.run(*LIMITS).stop(SIGKILL)
    daemon = real.status()["daemon_pid"]
    (real.pipe() / "control").unlink()
    real.run(*LIMITS)
    assert (real.heartbeats(1)["daemon_pid"], real.gate(100, 10)) == (daemon, "")
