"""Wedged servers are cured or reported, and no other is replaced. The servers are simulated."""

import json
import os
import subprocess
from signal import SIGCONT, SIGKILL, SIGSTOP

import pytest
from msgspec.structs import replace

from mps_agent.mps.canary import Outcome
from mps_agent.mps.programs import Programs
from mps_agent.supervisor import wedge
from mps_agent.supervisor.wedge import CanaryStep, ProbeResult, ServerRecord
from tests.testbed import parts
from tests.testbed.waiting import alive, eventually

LIMITS = "--memory-limit=900M", "--thread-percentage=30"
LIMITED = "through MPS, with 900 MiB and 30% of threads"
PASSES, HANGS, FAILS = Outcome(), Outcome(hung=True), Outcome(error="error 2")
ASK, END = CanaryStep.RUN_CANARY, CanaryStep.END


def look(*clients, without_memory=(), arrived=(), **known):
    holders, listed = frozenset(clients), frozenset((*clients, *without_memory))
    return replace(ProbeResult(9, listed, frozenset(arrived), listed, holders, holders), **known)


def play(*history, canary_works=True):
    """Return the steps that follow from looks and canaries' outcomes, each with its time."""
    watch, steps, is_running = ServerRecord(canary_works=canary_works), [], False
    for now, each in history:
        if isinstance(each, Outcome):
            watch, is_running = wedge.judged(watch, each, now), False
            continue
        watch = wedge.observe(watch, each, now)
        step = wedge.next_step(watch, each, now)
        if step is END or (step and not is_running):
            steps.append((now, step))
        if step is ASK and not is_running:
            watch, is_running = wedge.asking(watch, now), True
    return steps


def test_an_idle_gpu_is_left_alone():
    assert play(*((now, look()) for now in range(300))) == []


@pytest.mark.parametrize(("outcome", "ends"), [(PASSES, False), (FAILS, False), (HANGS, True)])
def test_only_a_server_that_hangs_its_canary_is_replaced(outcome, ends):
    steps = play((0, look(41)), (2, look()), (12, outcome), (12, look()))
    assert steps == [(2, ASK), *[(12, END)] * ends]


def test_a_client_that_came_and_went_between_two_probes_counts():
    assert play((0, look(arrived=[41]))) == [(0, ASK)]


def test_an_idle_server_does_not_wait_for_the_pause_between_canaries():
    history = (0, look(41, 42)), (1, look(41)), (2, PASSES), (3, look()), (4, look())
    assert play(*history) == [(1, ASK), (4, ASK)]


def test_a_server_with_clients_is_ended_only_after_two_verdicts():
    waiting = look(without_memory=[42])
    history = (0, look(41, without_memory=[42])), (1, waiting), (11, HANGS), (11, waiting)
    assert play(*history, (21, HANGS), (21, waiting)) == [(1, ASK), (11, ASK), (21, END)]
    assert play(*history, (12, PASSES), (40, waiting)) == [(1, ASK), (11, ASK)]


def test_a_newcomer_that_gets_memory_clears_the_doubt():
    history = [(0, look(41)), (1, look()), (2, look(42, arrived=[42])), (11, HANGS)]
    assert play(*history, (11, look(42)), (60, look(42))) == [(1, ASK)]


def test_a_client_that_may_have_got_its_memory_before_the_other_left_clears_nothing():
    history = [(0, look(41)), (1, look(without_memory=[42], arrived=[42])), (2, look(42))]
    assert play(*history, (11, HANGS), (11, look(42))) == [(1, ASK), (11, ASK)]


def test_a_canary_that_has_never_worked_convicts_only_with_a_client_that_hangs_too():
    alone = (0, look(41)), (1, look()), (11, HANGS), (11, look())
    assert play(*alone, canary_works=False) == [(1, ASK)]
    hung = look(without_memory=[42])
    history = (12, replace(hung, arrived=frozenset({42}))), (17, hung), (27, HANGS), (27, hung)
    steps = play(*alone, *history, (37, HANGS), (37, hung), canary_works=False)
    assert steps[1:] == [(17, ASK), (27, ASK), (37, END)]


def test_a_client_that_never_takes_memory_causes_one_canary():
    quiet = look(41, without_memory=[42])
    history = [(0, replace(quiet, arrived=frozenset({42}))), (5, quiet), (6, PASSES)]
    assert play(*history, *((n, quiet) for n in range(6, 99))) == [(5, ASK)]


def test_no_canary_gets_in_the_way_of_another_user():
    assert play((0, look(41)), (1, look(other_users=frozenset({42})))) == []


def test_only_a_client_that_was_never_served_hangs_on_a_wedged_server():
    finished, without_context, newcomer = 41, 42, 43
    watch = wedge.judged(
        wedge.observe(ServerRecord(), look(without_memory=[without_context]), 0), PASSES, 1
    )
    watch = wedge.observe(watch, look(finished, without_memory=[without_context]), 2)
    watch = wedge.observe(watch, look(without_memory=[finished, without_context, newcomer]), 3)
    assert watch.stuck == {newcomer}


def test_a_server_that_stays_stuck_without_clients_is_ended():
    stuck = [(n, look(is_active=False, unready_for=n)) for n in (10, 59, 60)]
    assert play(*stuck) == [(60, END)]
    assert play((60, look(without_memory=[41], is_active=False, unready_for=60))) == []


def proved(sim):
    """Start an agent, and wait until its first canary has left."""
    agent = sim.run(*LIMITS)
    sim.wait(until=lambda status: status["proof"]["verdict"] == "proved")
    return agent


def server_of(rig):
    return rig.wait(until=lambda status: status["servers"])["servers"][0]["pid"]


def next_server(rig, old):
    def is_new(status):
        return [each for each in status["servers"] if each["pid"] != old and each["limits"]]

    return rig.wait("ready", until=is_new, timeout=60)


def arrivals(rig):
    return (rig.root / "gpu0/log/control.log").read_text().count("NEW CLIENT")


def test_a_healthy_server_stays_when_its_last_client_has_left(sim):
    proved(sim)
    server = server_of(sim)
    sim.client().stop(SIGKILL)
    eventually(lambda: arrivals(sim) == 3)
    assert (sim.heartbeats(2)["violations"], sim.events(), server_of(sim)) == ([], [], server)


def test_an_idle_wedged_server_is_replaced_and_the_gate_is_closed_meanwhile(sim):
    proved(sim)
    before, server = sim.status(), server_of(sim)
    sim.client("--wedge").stop(SIGKILL)
    eventually(lambda: "waits for the verdict" in sim.gate(100, 10), timeout=60)
    assert next_server(sim, server)["daemon_pid"] == before["daemon_pid"]
    assert LIMITED in sim.client().output
    assert [each["code"] for each in sim.events()] == ["CanaryOverdue", "ServerWedged", "Recovered"]


def test_jobs_of_two_users_lose_no_server(sim):
    sim.run(*LIMITS, "--no-multi-user")
    for uid in (1000, 1001, 1000, 0, 1001):
        sim.client(f"--uid={uid}").stop(SIGKILL)
    sim.heartbeats(2)
    assert sim.events() == []


def test_a_wedged_server_is_kept_for_a_neighbour_also_by_the_next_agent(sim):
    agent = proved(sim)
    server, neighbour = server_of(sim), sim.client()
    sim.client("--wedge").stop(SIGKILL)
    hung = sim.start("simulate-client", "gpu0")

    def is_reported(status):
        return [each["pids"] for each in status["violations"]] == [[hung.pid]]

    for _ in range(2):
        status = sim.wait(
            "degraded", reason=f"(pid {neighbour.pid})", until=is_reported, timeout=90
        )
        assert (status["reason_code"], status["takes_work"]) == ("ServerWedged", False)
        assert [client["pid"] for client in status["clients"]] == [neighbour.pid]
        assert "hangs on a wedged MPS server" in status["violations"][0]["message"]
        assert "new clients hang" in sim.cli("exec", "gpu0", "--", "true").stderr
        findings = json.loads(sim.cli("doctor", "--json").stdout)["findings"]
        (cure,) = (each["cure"] for each in findings if each["id"] == "server-wedged")
        assert "--force` does so now, and ends their GPU work" in cure
        agent.stop(SIGKILL)
        agent = sim.start("run", *LIMITS)
    assert (sim.event("ServerWedged")["group"], neighbour.poll()) == ("gpu0", None)

    sim.wait("degraded", until=lambda status: status["agent_pid"] == agent.pid)
    assert [each["pids"] for each in sim.events() if each["code"] == "CutOff"] == [[hung.pid]]

    neighbour.stop()
    assert next_server(sim, server)["takes_work"]
    assert hung.wait(30) == 1
    assert LIMITED in sim.client().output


def test_a_wedged_server_whose_only_client_hangs_is_replaced(sim):
    proved(sim)
    server, first = server_of(sim), sim.client("--wedge")
    agent = sim.status()["agent_pid"]
    os.kill(agent, SIGSTOP)  # so that the newcomer is there before the server is seen idle
    first.stop(SIGKILL)
    hung = sim.start("simulate-client", "gpu0")
    eventually(lambda: arrivals(sim) == 3)
    os.kill(agent, SIGCONT)
    next_server(sim, server)
    assert hung.wait(30) == 1
    assert f"server {server} " in sim.event("ServerWedged")["message"]


def test_a_healthy_server_passes_its_canary_unseen(sim):
    proved(sim)
    server, neighbour = server_of(sim), sim.client()
    sim.client().stop(SIGKILL)
    eventually(lambda: arrivals(sim) == 4)
    status = sim.heartbeats(2)
    assert [client["pid"] for client in status["clients"]] == [neighbour.pid]
    assert (server_of(sim), status["state"], sim.events(), arrivals(sim)) == (
        server,
        "ready",
        [],
        4,
    )


def test_one_setting_turns_both_off(sim):
    sim.run("--no-wedge-recovery")
    server, neighbour = server_of(sim), sim.client()
    for client in (sim.client(), neighbour):
        client.stop(SIGKILL)
        sim.heartbeats(2)
    assert (alive(server), arrivals(sim)) == (True, 2)


def canary(rig, uid):
    env = {"CUDA_MPS_PIPE_DIRECTORY": str(rig.pipe())}
    process = rig.spawn(*Programs((), "").cuda, env=env, stdin=subprocess.PIPE, bufsize=0)
    process.stdin.write(f"tether\nbecome {uid}\nstart\nexit\n".encode())
    return process


def test_the_canary_reaches_nvidias_daemon_as_the_given_user(real):
    parts.need_root()
    real.run()
    process = canary(real, 1234)
    assert (process.wait(30), process.output.split("\n")[2]) == (0, "805 0")  # there is no GPU
    assert f"NEW CLIENT {process.pid} from user 1234" in real.cli("logs", "gpu0").stdout


def test_a_canary_that_hangs_in_nvidias_libcuda_ends_with_its_agent(rig):
    rig.stuck_server()
    rig.run()
    process = canary(rig, os.getuid())
    eventually(lambda: arrivals(rig))
    assert process.poll() is None
    process.stdin.close()
    assert process.wait(30) == 1
