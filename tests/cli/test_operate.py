"""The commands for a bad night."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from signal import SIGINT, SIGKILL, SIGSTOP

import psutil
import pytest

from mps_agent.rundir.admin import MAX_REQUEST_BYTES
from tests.testbed import parts
from tests.testbed.rig import AS_NOBODY, uuid
from tests.testbed.shared_gpu import Shared
from tests.testbed.waiting import alive, eventually

SHOW = "sh", "-c", "env | grep ^CUDA | sort"


def test_a_change_of_limits_outlasts_daemon_and_agent(real):
    words = "--memory-limit", "2G", "--thread-percentage", "30"
    agent = real.run(*words)
    result = real.cli("limits", "gpu0", "--memory-limit", "5%")
    assert result.returncode == 0
    assert "already running keep" in result.stdout
    assert real.defaults() == ["768M", "30.0"]
    real.replaced(real.signal_daemon(SIGKILL))
    assert real.defaults() == ["768M", "30.0"]
    agent.stop()
    real.run(*words)
    assert real.defaults() == ["768M", "30.0"]
    assert "--reset goes back to 2048 MiB" in real.cli("limits", "gpu0").stdout

    assert real.cli("limits", "gpu0", "--thread-percentage", "none").returncode == 0
    assert real.defaults() == ["768M", "100.0"]
    assert real.cli("limits", "gpu0", "--memory-limit", "1T").returncode == 2
    assert real.cli("limits", "gpu0", "--reset").returncode == 0
    assert real.defaults() == ["2G", "30.0"]


def test_a_newly_configured_limit_beats_an_older_change_by_hand(rig):
    agent = rig.run("--memory-limit", "2G")
    rig.cli("limits", "gpu0", "--memory-limit", "1G", "--thread-percentage", "10", check=True)
    agent.stop()
    rig.run("--memory-limit", "3G")
    assert rig.defaults() == ["3G", "10.0"]


def test_limits_that_follow_tenants_cannot_be_set(rig, cluster, token):
    group = Shared(rig, cluster, token)
    result = rig.cli("limits", group.name, "--memory-limit", "1G")
    assert result.returncode == 1
    assert "follows its tenants" in result.stderr


def test_exec_gives_any_user_a_share_and_real_cuda_finds_the_daemon(rig):
    rig.stand_in_server()
    parts.need_root()
    rig.run("--memory-limit", "4G", "--thread-percentage", "50")
    stale = {"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": "0=9G,1=9G"}
    result = rig.cli(
        "exec", "gpu0", "--memory-limit=1.5G", "--", *SHOW, env=stale, prefix=AS_NOBODY
    )
    assert result.stdout.split() == [
        "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=50",
        "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=1536M",
        f"CUDA_MPS_PIPE_DIRECTORY={rig.pipe()}",
        f"CUDA_VISIBLE_DEVICES={uuid(0)}",
    ]
    printed = rig.cli("exec", "gpu0", "--memory-limit=1.5G", "--print-env").stdout
    planning = [
        "GPU_SHARE_FRACTION=0.0500",
        "GPU_SHARE_MIB=1536",
        f"NVIDIA_VISIBLE_DEVICES={uuid(0)}",
    ]
    assert sorted(printed.replace("export ", "").split()) == result.stdout.split() + planning
    docker = rig.cli("exec", "gpu0", "--print-docker").stdout.split()
    assert {"--ipc=host", "--env=CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=4096M"} < set(docker)
    assert rig.cli("exec", "gpu0", "--", parts.cuinit(), prefix=AS_NOBODY).stdout == "805\n"
    assert rig.cli("exec", "gpu0", "--", "sh", "-c", "yes | head -1; exit 7").stderr == ""
    assert rig.cli("exec", "gpu0", "--", "sh", "-c", "exit 7").returncode == 7
    assert rig.cli("exec", "gpu0", "--", "no-such-program").returncode == 127


def test_exec_refuses_what_would_not_get_its_share(rig):
    def refusal(*words):
        result = rig.cli("exec", "gpu0", *words, "--", "echo", "ran")
        assert (result.returncode, result.stdout) == (1, "")
        return result.stderr

    agent = rig.run("--memory-limit", "4G")
    assert "allows each process 4096 MiB" in refusal("--memory-limit", "5G")
    agent.send_signal(SIGSTOP)
    eventually(lambda: psutil.Process(agent.pid).status() == "stopped")
    daemon = rig.signal_daemon(SIGKILL)["daemon_pid"]
    eventually(lambda: not alive(daemon))
    assert "cannot take this job now" in refusal()
    agent.stop(SIGKILL)
    assert "agent is not running" in refusal()


def test_stop_lets_go_of_one_gpu_until_start(rig):
    def open_gpus():
        paths = (each.path for each in psutil.Process(agent.pid).open_files())
        return sorted(path[-1] for path in paths if "/device-" in path)

    rig.gpus(2)
    for index in range(2):
        (rig.nvml / f"device-{index}").touch()
    words = "--memory-limit", "2G", "--compute-mode", "exclusive"
    agent = rig.run(*words)
    other, old = rig.wait("ready", "gpu1"), rig.status()
    assert rig.cli("stop", "gpu0").returncode == 0
    assert (alive(old["daemon_pid"]), (rig.nvml / "mode-0").read_text()) == (False, "0")
    assert rig.heartbeats(2)["state"] == "stopped"
    eventually(lambda: open_gpus() == ["1"])  # the other reopens at its next sample
    assert "`start gpu0`" in rig.cli("restart", "gpu0").stderr

    agent.stop(SIGKILL)
    agent = rig.run(*words, "--no-start-server", state="stopped")
    rig.heartbeats(2)
    eventually(lambda: open_gpus() == ["1"])  # the other reopens at its next sample
    assert rig.cli("start", "gpu0").returncode == 0
    assert rig.defaults() == ["2G", "100.0"]
    eventually(lambda: (rig.nvml / "mode-0").read_text() == "3")
    assert rig.wait("ready", "gpu1")["daemon_pid"] == other["daemon_pid"]


@pytest.mark.parametrize("command", ["restart", "stop"])
def test_a_drain_waits_for_clients_and_holds_new_ones(sim, command):
    sim.run()
    client, old = sim.client(), sim.status()
    assert f"pid {client.pid}" in sim.cli(command, "gpu0").stderr
    late = sim.cli(command, "gpu0", "--drain", "--timeout", "0.1")
    assert late.returncode == 1
    assert "still serving" in late.stderr

    given_up = sim.start(command, "gpu0", "--drain")
    given_up.says(f"waiting for 1 client: pid {client.pid}")
    assert "draining" in sim.cli("exec", "gpu0", "--", "true").stderr
    given_up.stop(SIGINT)
    sim.wait("ready", until=lambda status: not status["draining"])

    drain = sim.start(command, "gpu0", "--drain")
    drain.says("waiting")
    assert (client.poll(), alive(old["daemon_pid"])) == (None, True)
    client.stop()
    assert (drain.wait(30), alive(old["daemon_pid"])) == (0, False)


def test_restart_all_goes_on_past_a_refusal(sim):
    sim.run("--simulated-gpus=3")
    sim.wait("ready", "gpu1")
    client = sim.client()
    sim.cli("stop", "gpu2", check=True)
    result = sim.cli("restart", "--all")
    assert result.returncode == 1
    assert "gpu2 stays stopped" in result.stdout
    assert [sim.status(f"gpu{index}")["restarts"] for index in range(3)] == [0, 1, 0]
    assert sim.cli("restart", "--all", "--drain", "--timeout=0", "--force").returncode == 0
    assert client.wait(30) == 1


def test_ctl_passes_one_command(real):
    real.run("--thread-percentage", "30")
    assert real.cli("ctl", "gpu0", "get_default_active_thread_percentage").stdout == "30.0\n"
    for words in (["quit"], [" quit", "-t", "1"], ["ps\nquit"], ["x" * 5000], [""], ["nonsense"]):
        assert real.cli("ctl", "gpu0", *words).returncode == 2
    assert real.cli("ctl", "gpu0", "start_server", "-uid", os.geteuid()).returncode == 0
    assert real.wait("degraded", reason="server fails")["restarts"] == 0


def test_fifty_calls_at_once_get_right_answers(rig):
    def call(number):
        if number % 3 == 0:
            (group,) = json.loads(rig.cli("status", "--json").stdout)["groups"]
            return group["state"] == "ready"
        if number % 3 == 1:
            reply = rig.cli("ctl", "gpu0", "get_client_list", 900000 + number).stdout
            return reply == f"Server {900000 + number} not found\n"
        reply = rig.cli("limits", "gpu0", "--thread-percentage", number).stdout
        return f" {number}% of threads" in reply

    old = rig.run() and rig.status()
    with ThreadPoolExecutor(50) as pool:
        assert list(pool.map(call, range(50))) == [True] * 50
    assert (rig.status()["daemon_pid"], rig.status()["restarts"]) == (old["daemon_pid"], 0)


def test_logs_hide_probes_and_follow_a_new_daemon(real):
    real.run("--memory-limit", "2G")
    real.heartbeats(1)
    assert len(real.cli("logs", "gpu0").stdout.splitlines()) == 2  # the daemon's greeting
    assert "Cmd:get_server_list" in real.cli("logs", "gpu0", "--raw").stdout
    follower = real.start("logs", "gpu0", "-f", "-n", "1")
    follower.says("To connect")
    new = real.replaced(real.signal_daemon(SIGKILL))
    follower.says(f"{new['daemon_pid']}] Starting control daemon")
    real.control("\x1b[31mred")
    follower.says("\\x1b[31mred")
    assert follower.output.count("Starting control daemon") == 1


def test_the_log_can_be_json(rig):
    agent = rig.run("--log-format", "json")
    agent.stop()
    lines = [json.loads(line) for line in agent.output.splitlines()]
    assert {tuple(line) for line in lines} == {("time", "level", "group", "message")}
    assert ("gpu0", "ready") in {(line["group"], line["message"][:5]) for line in lines}


def test_a_user_without_root_may_look_but_not_change(rig):
    parts.need_root()
    rig.run()
    eventually((rig.root / "gpu0/agent.sock").exists)
    for words in ("status", "status gpu0", "limits gpu0", "logs gpu0"):
        assert rig.cli(*words.split(), prefix=AS_NOBODY).returncode == 0
    changes = (
        "restart gpu0",
        "stop gpu0",
        "start gpu0",
        "ctl gpu0 ps",
        "limits gpu0 --reset",
        "reap",
    )
    for words in changes:
        result = rig.cli(*words.split(), prefix=AS_NOBODY)
        assert result.returncode == 1
        assert "Use sudo" in result.stderr


def test_an_oversized_or_malformed_request_is_refused_and_the_agent_goes_on(rig):
    rig.run()
    path = str(eventually(lambda: next(rig.root.glob("gpu0/agent.sock"), None)))
    for request, said in ((b"x" * (MAX_REQUEST_BYTES + 1), "larger than"), (b"{\n", "understand")):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(30)
            connection.connect(path)
            connection.sendall(request)  # the first never ends its line
            replies = map(json.loads, connection.makefile())
            last = next(reply for reply in replies if reply["exit_status"] is not None)
        assert last["exit_status"] == 2
        assert said in last["message"]
    assert "larger than" in rig.cli("ctl", "gpu0", "x" * MAX_REQUEST_BYTES).stderr
    assert rig.cli("ctl", "gpu0", "get_default_client_priority").stdout == "0\n"


def test_only_a_flag_changes_limits(rig):
    rig.run("--memory-limit=900M")
    rig.cli("limits", "gpu0", "--thread-percentage=20", check=True)
    for name, text in (("MEMORY_LIMIT", "100M"), ("THREAD_PERCENTAGE", "5"), ("RESET", "true")):
        result = rig.cli("limits", "gpu0", env={f"MPS_AGENT_{name}": text})
        assert "each new client gets 900 MiB and 20%" in result.stdout
    assert rig.defaults() == ["900M", "20.0"]


def test_a_stopped_group_is_not_launched_at_the_agents_start(rig):
    agent = rig.run("--memory-limit=900M")
    rig.cli("stop", "gpu0", check=True)
    agent.stop()
    log = (rig.root / "gpu0/log/control.log").read_text()
    agent = rig.run("--memory-limit=900M", state="stopped")
    rig.heartbeats(2)
    assert (rig.root / "gpu0/log/control.log").read_text() == log
    assert "starting" not in agent.output


def test_a_forced_restart_is_not_overtaken_by_a_waiting_one(sim):
    sim.run()
    client = sim.client()
    server = sim.status()["servers"][0]["pid"]
    waiting = sim.start("restart", "gpu0", "--drain")
    waiting.says("waiting for 1 client")
    assert sim.cli("restart", "gpu0", "--force").returncode == 0
    assert (alive(server), client.wait(30), waiting.wait(30)) == (False, 1, 0)
    assert sim.wait("ready")["restarts"] == 1


@pytest.mark.parametrize("nvml", ["slow", "failing"])
def test_the_compute_mode_is_restored_at_the_stop_or_that_is_said_loudly(rig, nvml):
    agent = rig.run("--memory-limit=900M", "--compute-mode=exclusive")
    trouble = rig.nvml / ("hang-mode" if nvml == "slow" else "fail-mode")
    trouble.write_text("15")
    agent.terminate()
    agent.says("stays in exclusive compute mode")
    trouble.unlink()
    expected = (0, "0") if nvml == "slow" else (1, "3")
    assert (agent.wait(30), (rig.nvml / "mode-0").read_text()) == expected


def test_limits_that_cannot_be_read_back_are_marked_and_the_holder_is_named(rig):
    rig.run("--memory-limit=900M")
    assert "900M " in rig.cli("status").stdout
    holder = rig.hold_control_pipe()
    verified = rig.wait("degraded", reason=f"pid {holder.pid} (")["limits_verified_at"]
    table = eventually(lambda: "900M?" in (text := rig.cli("status").stdout) and text, pause=0.5)
    assert "last read back" in table
    assert rig.status()["limits_verified_at"] == verified
    holder.stop()
    assert rig.wait("ready")["limits_verified_at"] > verified
    assert "900M " in rig.cli("status").stdout


def test_an_interrupted_restart_says_whether_it_was_called_off(sim):
    sim.run()
    sim.client()
    sender = sim.start("restart", "gpu0", "--drain")
    sender.says("waiting for 1 client")
    assert sender.stop() == 130
    assert "was called off, and nothing" in sender.output
    assert (sim.status()["restarts"], sim.cli("reap", "gpu0").returncode) == (0, 1)


def test_a_restart_that_is_interrupted_too_late_says_so(rig):
    rig.stuck_server()  # so the restart goes on waiting for a server
    rig.run(state="starting")
    rig.wait(until=lambda status: status["daemon_pid"])
    sender = rig.start("restart", "gpu0", "--force")
    rig.event("RestartRequested")
    assert sender.stop() == 130
    assert "had already been carried out" in sender.output


def test_ctl_on_a_hung_daemon_gives_a_cure_that_can_be_typed(rig):
    rig.run()
    rig.program(
        "nvidia-cuda-mps-control",
        f"""[ $# = 0 ] || exec {rig.control_program[0]} "$@"
input=$(cat); case $input in *get_device_client_list*) exec sleep 60;; esac
echo "$input" | {rig.control_program[0]}""",
    )
    assert "`mps-agent restart gpu0`" in rig.cli("ctl", "gpu0", "get_device_client_list").stderr


def test_no_way_of_setting_a_limit_takes_one_that_fits_no_context(rig):
    rig.run()
    for words in (["limits", "gpu0"], ["exec", "gpu0", "--print-env"]):
        result = rig.cli(*words, "--memory-limit=2M")
        assert result.returncode == 2
        assert "a CUDA context alone" in result.stderr
