"""What needs a live server and clients, and so runs on the simulator."""

import os
import shutil
import subprocess
import sys
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM

import psutil
import pytest

from mps_agent.simulator.driver import PROGRAMS
from tests.testbed import parts
from tests.testbed.rig import AS_NOBODY
from tests.testbed.waiting import alive, eventually

LIMITS = "--memory-limit", "2G", "--thread-percentage", "30"


def serving(sim, *words):
    agent, client = sim.run(*LIMITS, *words), sim.client()
    status = sim.wait("ready", until=lambda s: [c["memory_mib"] for c in s["clients"]] == [256])
    return agent, client, status


def test_the_simulator_says_what_it_is(sim):
    assert "SIMULATED" in sim.run().output
    assert sim.status()["simulated"] is True
    assert "Simulated" in sim.cli("status").stdout


def test_the_simulator_needs_no_root(sim):
    """A user namespace gives another uid and no capabilities, but can still read the checkout."""
    parts.need(shutil.which("unshare"), "util-linux")
    user = "unshare", "--user", "--map-user=1234", "--map-group=1234"
    parts.need(subprocess.run([*user, "true"]).returncode == 0, "user namespaces")
    sim.run(*LIMITS, prefix=user)
    assert "2048 MiB and 30%" in sim.client(prefix=user).output


def test_clients_get_the_limits(sim):
    _, client, status = serving(sim)
    assert "through MPS, with 2048 MiB and 30% of threads" in client.output
    assert status["clients"][0]["pid"] == client.pid
    assert "out of memory" in sim.cli("simulate-client", "gpu0", "--allocate", "3G").stderr


def test_drift_on_a_live_server_is_repaired_even_within_one_g(sim):
    agent = sim.run(*LIMITS)
    server = sim.status()["servers"][0]["pid"]
    sim.control(
        f"set_active_thread_percentage {server} 90", f"set_device_pinned_mem_limit {server} 0 3000M"
    )
    agent.says(f"server {server} had drifted")
    assert "2048 MiB and 30%" in sim.client().output


def test_a_killed_server_is_replaced_without_a_restart(sim):
    sim.run(*LIMITS)
    server = sim.status()["servers"][0]["pid"]
    os.kill(server, SIGKILL)
    status = sim.wait("ready", until=lambda s: [x for x in s["servers"] if x["pid"] != server])
    assert status["restarts"] == 0


def test_fault_is_degraded_until_its_clients_have_left(sim):
    sim.run()
    client = sim.client("--fault")
    sim.wait(
        "degraded", reason=f"FAULT (Client process {client.pid} encountered a fatal GPU error)"
    )
    client.stop()
    assert sim.wait("ready")["restarts"] == 0
    sim.event("Recovered")


def test_a_waiting_uid_is_reported(sim):
    _, first, _ = serving(sim, "--no-multi-user")
    second = sim.start("simulate-client", "gpu0", "--uid", "4321")
    sim.wait("degraded", reason="uid 4321 is waiting")
    first.stop()
    second.says("2048 MiB and 30%")
    sim.wait("ready")


@pytest.mark.parametrize("agent_dies_too", [False, True])
def test_a_server_outlives_its_daemon_for_as_long_as_its_clients(sim, agent_dies_too):
    agent, client, old = serving(sim)
    server = old["servers"][0]["pid"]
    if agent_dies_too:
        agent.stop(SIGKILL)
    sim.signal_daemon(SIGKILL)
    if agent_dies_too:
        sim.start("run", *LIMITS)
    sim.replaced(old, state="degraded", reason=f"server {server} outlived its daemon")
    assert "2048 MiB" in sim.client().output  # the new daemon serves meanwhile
    sim.heartbeats(2)
    assert (alive(server), client.poll()) == (True, None)
    client.stop()
    sim.wait("ready")
    assert not alive(server)
    assert all("does not end on SIGKILL" not in each.output for each in sim.started)


def test_a_client_that_misses_the_daemon_before_the_agent_notices_is_reported(sim):
    agent = sim.run(*LIMITS)
    sim.heartbeats(1)
    agent.send_signal(SIGSTOP)
    (sim.pipe() / "control").unlink()
    client = sim.client()
    agent.send_signal(SIGCONT)
    assert "WITHOUT MPS" in client.output
    for _ in ("this agent", "the next"):
        (found,) = sim.wait("ready", until=lambda status: status["violations"])["violations"]
        assert (found["kind"], found["pids"]) == ("outside_mps", [client.pid])
        agent.stop(SIGKILL)
        agent = sim.run(*LIMITS)


def test_adoption_does_not_disturb_clients(sim):
    agent, client, old = serving(sim)
    agent.stop(SIGKILL)
    agent = sim.run(*LIMITS)
    status = sim.heartbeats(1)
    assert (status["daemon_pid"], status["servers"]) == (old["daemon_pid"], old["servers"])
    assert client.poll() is None
    assert (agent.stop(), alive(old["servers"][0]["pid"])) == (0, False)


def test_restart_names_the_clients_and_needs_force(sim):
    sim.run()
    old, client = sim.status(), sim.client()  # too new for the last probe
    result = sim.cli("restart", "gpu0")
    assert result.returncode == 1
    assert f"pid {client.pid} (" in result.stderr
    assert sim.status()["daemon_pid"] == old["daemon_pid"]
    assert sim.cli("restart", "gpu0", "--force").returncode == 0
    assert client.wait(30) == 1


def test_restart_of_a_hung_daemon_needs_no_force_and_spares_clients(sim):
    _, client, old = serving(sim)
    sim.signal_daemon(SIGSTOP)
    assert sim.cli("restart", "gpu0").returncode == 0
    sim.replaced(old, state="degraded", reason="outlived")
    assert client.poll() is None


def test_run_does_not_wait_for_clients_by_default(sim):
    agent, client, _ = serving(sim)
    assert (agent.stop(), client.wait(30), sim.processes()) == (0, 1, [])


@pytest.mark.parametrize("end", ["client leaves", "second signal"])
def test_a_drain_keeps_supervising(sim, end):
    agent, client, _ = serving(sim, "--drain-timeout", "600")
    agent.terminate()
    sim.wait("stopping", reason="waiting for 1 client")
    sim.replaced(sim.signal_daemon(SIGKILL), state="stopping")
    assert (agent.poll(), client.poll()) == (None, None)
    (client if end == "client leaves" else agent).send_signal(SIGTERM)
    assert agent.wait(30) == 0
    eventually(lambda: not sim.processes())


def test_a_drain_ends_at_its_timeout(sim):
    agent, client, status = serving(sim, "--drain-timeout", "1")
    assert (agent.stop(), client.wait(30)) == (0, 1)
    assert "waiting for 1 client" in agent.output
    assert not psutil.pid_exists(status["servers"][0]["pid"])


def test_real_mode_never_loads_the_simulator(rig):
    agent = rig.run(prefix=[sys.executable, "-X", "importtime"])
    assert "mps_agent.supervisor" in agent.output
    assert "mps_agent.simulator" not in agent.output


@pytest.mark.parametrize("manner", ["silent", "stop"])
def test_a_daemon_that_does_not_echo_unknown_words_is_supervised_all_the_same(sim, manner):
    sim.env["CUDA_SIMULATED_UNKNOWN_WORD"] = manner
    sim.run("--memory-limit=2G")
    assert "Unknown command" not in sim.front_end("no-such-word\n").stdout
    client = sim.client()
    sim.wait(until=lambda status: [c["pid"] for c in status["clients"]] == [client.pid])
    assert sim.cli("limits", "gpu0", "--memory-limit=1G").returncode == 0
    status = sim.heartbeats(3)
    assert (status["state"], status["restarts"]) == ("ready", 0)
    assert status["servers"][0]["limits"]["memory_mib"] == 1024


def test_an_orphan_is_kept_for_a_client_that_has_no_memory_yet(sim):
    agent = sim.run("--no-wedge-recovery")
    (server,) = sim.heartbeats(1)["servers"]
    os.kill(agent.pid, SIGSTOP)  # so that no probe lists the client
    env = {"CUDA_MPS_PIPE_DIRECTORY": str(sim.pipe())}
    client = sim.spawn(*PROGRAMS.cuda, env=env, stdin=subprocess.PIPE, bufsize=0)
    client.stdin.write(b"start\n")
    client.says("0 40")
    sim.signal_daemon(SIGKILL)
    os.kill(agent.pid, SIGCONT)
    sim.wait("degraded", reason=f"kept for 1 client (pid {client.pid})")
    assert alive(server["pid"])


def test_exec_holds_a_second_user_and_says_for_whom(sim):
    parts.need_root()
    sim.run("--no-multi-user")
    client = sim.client()
    sim.wait(until=lambda status: status["clients"])
    assert sim.cli("exec", "gpu0", "--", "true").returncode == 0
    refused = sim.cli("exec", "gpu0", "--", "true", prefix=AS_NOBODY)
    assert refused.returncode == 1
    assert "uid 65534 waits for the clients of uid 0" in refused.stderr
    waiting = sim.start("exec", "gpu0", "--wait=60", "--", "true", prefix=AS_NOBODY)
    client.stop()
    assert waiting.wait(60) == 0
