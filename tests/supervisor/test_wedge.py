"""Idle servers are replaced, and wedged ones cured or reported. The servers are simulated."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from signal import SIGCONT, SIGKILL, SIGSTOP

import pytest
from msgspec.structs import replace

from mps_agent.mps.programs import Programs
from mps_agent.supervisor import wedge
from mps_agent.supervisor.wedge import ProbeResult, Step, Watch
from mps_agent.supervisor.wedge_watch import WedgeWatch
from tests.testbed import parts
from tests.testbed.waiting import alive, eventually

LIMITS = "--memory-limit=900M", "--thread-percentage=30"
LIMITED = "through MPS, with 900 MiB and 30% of threads"


def look(*clients, **known):
    return replace(ProbeResult(9, frozenset(clients), holders=frozenset(clients)), **known)


def play(*history):
    """Return the steps that follow from looks at these times, each with its time."""
    watch, steps = Watch(), []
    for now, each in history:
        watch = wedge.observe(watch, each, now)
        if step := wedge.next_step(watch, each, now):
            watch = wedge.began(watch, step, now)
            steps.append((now, step))
    return steps


def test_an_idle_gpu_is_left_alone():
    assert play(*((now, look()) for now in range(300))) == []


def test_a_server_is_asked_to_exit_a_moment_after_its_last_client_and_then_ended():
    history = (0, look(41)), (2, look()), (2.5, look()), (3, look()), (3.5, look()), (4, look())
    assert play(*history) == [(3, Step.ASK_TO_EXIT), (4, Step.END)]


def test_a_client_that_came_and_went_between_two_probes_counts():
    assert play((0, look(arrived=frozenset({41}))), (1, look())) == [(1, Step.ASK_TO_EXIT)]


@pytest.mark.parametrize(
    "newcomer",
    [
        look(42),
        look(arrived=frozenset({42}), alive=frozenset({42})),
        look(refused_to_exit=True),
        look(holders=frozenset({42})),
    ],
    ids=["listed", "in the log", "by the server's word", "in NVML"],
)
def test_a_server_with_any_sign_of_a_newcomer_is_not_ended(newcomer):
    steps = play((0, look(41)), (2, look()), (3, look()), (4, newcomer), (5, newcomer))
    assert steps == [(3, Step.ASK_TO_EXIT), (4, Step.RUN_CANARY)]


def test_many_short_jobs_cause_three_replacements_a_minute():
    watch, server, steps = Watch(), 100, []
    for now in range(600):
        each = replace(look(41) if now % 3 == 0 else look(), server=server)
        watch = wedge.observe(watch, each, now)
        if step := wedge.next_step(watch, each, now):
            watch = wedge.began(watch, step, now)
            server += step is Step.ASK_TO_EXIT
            steps.append(step)
    assert steps.count(Step.ASK_TO_EXIT) == 30
    assert 0 < steps.count(Step.RUN_CANARY) <= 60


def test_a_client_that_never_takes_memory_causes_one_canary():
    quiet = look(41, 42, holders=frozenset({41}))
    history = [(0, replace(quiet, arrived=frozenset({42}))), *((n, quiet) for n in range(1, 99))]
    assert play(*history) == [(5, Step.RUN_CANARY)]


def test_only_a_hang_or_an_answer_changes_the_verdict():
    for before in (False, True):
        verdicts = [wedge.judged(Watch(9, wedged=before), each, 0) for each in (True, False, None)]
        assert [each.wedged for each in verdicts] == [True, False, before]


def test_only_a_client_that_was_never_served_hangs_on_a_wedged_server():
    finished, without_context, newcomer = 41, 42, 43
    watch = wedge.observe(Watch(), look(without_context, holders=frozenset()), 0)
    watch = wedge.judged(watch, False, 1)
    watch = wedge.observe(watch, look(finished, without_context, holders=frozenset({finished})), 2)
    watch = wedge.observe(watch, look(finished, without_context, newcomer, holders=frozenset()), 3)
    watcher = WedgeWatch(*[None] * 6)
    watcher._watch = wedge.judged(watch, True, 20)
    assert watcher.hung == {newcomer}


def test_a_server_that_stays_stuck_without_clients_is_ended():
    stuck = [(n, look(is_active=False, unready_for=n)) for n in (10, 59, 60)]
    assert play(*stuck) == [(60, Step.END)]
    assert play((60, look(41, is_active=False, unready_for=60, holders=frozenset()))) == []


def server_of(rig):
    return rig.wait(until=lambda status: status["servers"])["servers"][0]["pid"]


def next_server(rig, old):
    def is_new(status):
        return [each for each in status["servers"] if each["pid"] != old and each["limits"]]

    return rig.wait("ready", until=is_new, timeout=60)


def arrivals(rig):
    return (rig.root / "gpu0/log/control.log").read_text().count("NEW CLIENT")


@pytest.mark.parametrize("words", [[], ["--wedge"]])
def test_a_server_is_replaced_after_its_last_client_and_that_is_no_news(sim, words):
    sim.run(*LIMITS)
    before, server = sim.status(), server_of(sim)
    sim.client(*words).stop(SIGKILL)
    assert next_server(sim, server)["daemon_pid"] == before["daemon_pid"]
    assert LIMITED in sim.client().output
    assert (sim.heartbeats(1)["violations"], sim.events(), arrivals(sim)) == ([], [], 2)


def test_clients_that_come_as_a_server_is_replaced_are_limited_and_keep_running(sim):
    agent = sim.run(*LIMITS)
    server = server_of(sim)
    sim.client().stop(SIGKILL)
    os.kill(server, SIGSTOP)  # so that its exit takes a while
    agent.says("replacing server")
    with ThreadPoolExecutor(3) as pool:
        clients = list(pool.map(lambda _: sim.client(), range(3)))
    status = sim.wait("ready", until=lambda status: len(status["clients"]) == 3)
    assert status["servers"][0]["pid"] != server
    assert [(LIMITED in each.output, each.poll()) for each in clients] == [(True, None)] * 3
    assert (sim.heartbeats(1)["violations"], sim.events()) == ([], [])


def test_a_wedged_server_is_kept_for_a_neighbour_also_by_the_next_agent(sim):
    agent = sim.run(*LIMITS)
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
    assert (hung.wait(30), LIMITED in sim.client().output) == (1, True)


def test_a_wedged_server_whose_only_client_hangs_is_replaced(sim):
    sim.run(*LIMITS)
    server, first = server_of(sim), sim.client("--wedge")
    agent = sim.status()["agent_pid"]
    os.kill(agent, SIGSTOP)  # so that the newcomer is there before the server is seen idle
    first.stop(SIGKILL)
    hung = sim.start("simulate-client", "gpu0")
    eventually(lambda: arrivals(sim) == 2)
    os.kill(agent, SIGCONT)
    next_server(sim, server)
    assert (hung.wait(30), f"server {server} " in sim.event("ServerWedged")["message"]) == (1, True)


def test_a_healthy_server_passes_its_canary_unseen(sim):
    sim.run(*LIMITS)
    server, neighbour = server_of(sim), sim.client()
    sim.client().stop(SIGKILL)
    eventually(lambda: arrivals(sim) == 3)
    status = sim.heartbeats(2)
    assert [client["pid"] for client in status["clients"]] == [neighbour.pid]
    assert (server_of(sim), status["state"], sim.events(), arrivals(sim)) == (
        server,
        "ready",
        [],
        3,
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
    return rig.spawn(*Programs((), "").canary_command(uid), env=env, stdin=subprocess.PIPE)


def test_the_canary_reaches_nvidias_daemon_as_the_given_user(real):
    parts.need_root()
    real.run()
    process = canary(real, 1234)
    assert process.wait(30) == 1  # there is no GPU
    assert f"NEW CLIENT {process.pid} from user 1234" in real.cli("logs", "gpu0").stdout


def test_a_canary_that_hangs_in_nvidias_libcuda_ends_with_its_agent(rig):
    rig.stuck_server()
    rig.run()
    process = canary(rig, os.getuid())
    eventually(lambda: arrivals(rig))
    assert process.poll() is None
    process.stdin.close()
    assert process.wait(30) == 1
