"""What a group records, and who is told that a server is gone."""

import json
import os
from datetime import UTC, datetime, timedelta
from signal import SIGCONT, SIGKILL, SIGSTOP
from types import SimpleNamespace
from uuid import uuid4

import msgspec
import pytest

from mps_agent.model.events import MAX_BYTES, MAX_EVENTS, Event, History
from mps_agent.model.limits import Limits
from mps_agent.model.paths import GroupPaths
from mps_agent.mps import connections
from mps_agent.mps.protocol import Server
from mps_agent.rundir.history import MAX_REMOVED_GROUPS, groups_with_history, write_history
from mps_agent.service.logs import log
from mps_agent.supervisor.desired import Tenant
from mps_agent.supervisor.recorder import EventRecorder
from tests.testbed.cluster import free_port
from tests.testbed.metrics import scrape, values
from tests.testbed.values import SHORT_FAULT
from tests.testbed.waiting import eventually


def event(code, message="", pods=(), age=0):
    return Event(datetime.now(UTC) - timedelta(hours=age), "gpu0", code, message, list(pods))


def cut_off(status):
    return [pid for v in status["violations"] if v["kind"] == "cut_off" for pid in v["pids"]]


def seen(rig, *words):
    """A client that outlives its server, once a probe has listed it."""
    client = rig.client("--linger", *words)
    record = rig.root / "gpu0/processes.json"
    eventually(lambda: f'"client":{{"pid":{client.pid},' in record.read_text())
    return client


@pytest.mark.parametrize("size", [10, 1000])
def test_a_noisy_cause_flushes_only_itself(size):
    rare = [event("DaemonHung"), event("OverShare", pods=["a/quiet"]), event("GpuFault", "x" * 999)]
    history = History()
    for each in [*rare, *(event("OverShare", f"{n:{size}}", ["a/noisy"]) for n in range(500))]:
        history = history.with_event(each)
    assert (history.events[:3], history.events[-1]) == (rare, each)
    assert len(history.events) <= MAX_EVENTS
    assert len(msgspec.json.encode(history.events)) <= MAX_BYTES
    assert history.counts == {"DaemonHung": 1, "OverShare": 501, "GpuFault": 1}


def test_only_the_newest_removed_groups_keep_their_history(tmp_path):
    (tmp_path / "live").mkdir()
    for age, name in enumerate(["live", *(f"gone{n}" for n in range(MAX_REMOVED_GROUPS + 9))]):
        write_history(paths := GroupPaths(tmp_path, name), History())
        os.utime(paths.history, (age, age))
    kept = {paths.name for paths in groups_with_history(tmp_path)}
    assert kept == {"live", *(f"gone{n}" for n in range(8, MAX_REMOVED_GROUPS + 9))}


def test_one_record_feeds_log_history_and_metrics_and_outlasts_the_agent(rig):
    words = "--thread-percentage=30", "--log-format=json", f"--metrics-port={(port := free_port())}"
    agent = rig.run(*words)
    rig.replaced(rig.signal_daemon(SIGKILL))
    rig.replaced(rig.signal_daemon(SIGSTOP))
    rig.control("set_default_active_thread_percentage 90")
    rig.event("LimitRepaired")
    agent.says("LimitRepaired")
    rig.wait(until=lambda status: "LimitRepaired" in status["event_counts"])
    agent.stop(SIGKILL)
    rig.run(*words)
    rig.event("AgentRestarted")

    codes = ["DaemonDied", "DaemonHung", "LimitRepaired", "AgentRestarted"]
    found = [json.loads(line) for line in rig.cli("events", "--json").stdout.splitlines()]
    assert [each["code"] for each in found] == codes
    assert found[0].keys() >= {"time", "group", "code", "message", "pods", "pids"}
    logged = [line for line in map(json.loads, agent.output.splitlines()) if "code" in line]
    assert [(x["code"], x["message"]) for x in logged] == [
        (x["code"], x["message"]) for x in found[:3]
    ]
    text = scrape(port)
    assert [values(text, "events_total", code=code) for code in codes] == [[1]] * 4
    assert sum(values(text, "restarts_total")) == 2


def test_an_orderly_stop_is_no_event_and_an_outage_has_two(rig):
    assert rig.run().stop() == 0
    rig.run()
    (server := rig.bin / "nvidia-cuda-mps-server").rename(away := rig.bin / "away")
    rig.signal_daemon(SIGKILL)
    rig.wait("down")
    rig.heartbeats(2)
    away.rename(server)
    rig.event("Recovered")
    assert [each["code"] for each in rig.events()] == ["DaemonDied", "ProgramMissing", "Recovered"]


def test_a_server_that_keeps_failing_is_one_event(real):
    real.run(state="degraded")
    log = real.root / "gpu0/log/control.log"
    eventually(lambda: log.read_text().count("exited with status") >= 3)
    (failure,) = real.events()
    assert failure["code"] == "ServerFailed"
    assert "no CUDA-capable" in failure["message"]


@pytest.mark.parametrize("when", ["between probes", "as the daemon dies", "without an agent"])
def test_a_fault_that_no_probe_sees_names_culprit_and_victims(rig, when):
    agent = rig.run()
    agent.send_signal(SIGSTOP)
    with (rig.root / "gpu0/log/control.log").open("a") as log:
        log.write(SHORT_FAULT)
    if when == "as the daemon dies":
        rig.signal_daemon(SIGKILL)
    agent.send_signal(SIGKILL if when == "without an agent" else SIGCONT)
    if when == "without an agent":
        agent.wait()
        rig.run()
    fault = rig.event("GpuFault")
    assert fault["pids"] == [6100, 6150]
    assert "pid 6100 caused a fatal GPU error, which also hit pid 6150" in fault["message"]
    assert rig.wait("ready")["event_counts"]["GpuFault"] == 1


@pytest.mark.parametrize("cause", ["killed server", "forced restart", "killed container"])
def test_a_process_that_lost_its_server_is_cut_off_until_it_ends(sim, cause):
    agent = sim.run()
    client, status = seen(sim), sim.status()
    server = status["servers"][0]["pid"]
    if cause == "forced restart":
        assert sim.cli("restart", "gpu0", "--force").returncode == 0
    elif cause == "killed server":
        os.kill(server, SIGKILL)
    else:
        agent.stop(SIGKILL)
        for pid in (status["daemon_pid"], server):
            os.kill(pid, SIGKILL)
        agent = sim.run()
    assert cut_off(sim.wait("ready", until=cut_off)) == [client.pid]
    assert sim.event("ServerLost")["pids"] == sim.event("CutOff")["pids"] == [client.pid]

    agent.stop(SIGKILL)  # the next agent knows it too, and it is no news
    sim.run()
    counts = sim.heartbeats(2)["event_counts"]
    assert (cut_off(sim.status()), counts["ServerLost"], counts["CutOff"]) == ([client.pid], 1, 1)
    assert sim.cli("restart", "gpu0").returncode == 0  # it has nothing left to lose
    client.stop()
    sim.wait(until=lambda status: not status["violations"])


def test_a_client_that_came_and_was_cut_off_between_two_probes(sim):
    agent = sim.run()
    sim.heartbeats(1)
    agent.send_signal(SIGSTOP)
    while sim.front_end("x\n").stdout == "":  # a probe may have been under way
        pass
    client = sim.client("--linger")
    os.kill(sim.status()["servers"][0]["pid"], SIGKILL)
    client.says("is gone")
    agent.send_signal(SIGCONT)
    assert cut_off(sim.wait(until=cut_off)) == [client.pid]


def test_no_one_is_cut_off_when_a_server_ends_for_want_of_clients(sim):
    sim.run("--no-multi-user")
    seen(sim, "--uid=1000").stop()  # the server of uid 0 made way for it
    orphaned = seen(sim, "--uid=1001")
    sim.signal_daemon(SIGKILL)
    sim.wait("degraded", reason="outlived")
    orphaned.stop()
    sim.wait("ready")
    assert sim.cli("restart", "gpu0", "--force").returncode == 0
    assert not {"ServerLost", "CutOff"} & sim.heartbeats(1)["event_counts"].keys()


@pytest.fixture
def connected(rig):
    """A server with a client, which a probe has listed."""
    known = connections.Connections()
    known.server, known.client = rig.spawn("sleep", 600), rig.spawn("sleep", 600)
    known.listed = [Server(known.server.pid, "ACTIVE", object(), (known.client.pid,))]
    known.note_probe(known.listed)
    return known


def queue(known, process):
    line = f"NEW CLIENT {process.pid} from user 9: Server is not ready"
    known.note_log(f"[2026-01-02 03:00:00.700 Control 5] {line}")


@pytest.mark.parametrize("by_the_next_agent", [False, True])
def test_a_change_of_uid_cuts_off_no_process_that_runs_on(rig, connected, by_the_next_agent):
    queue(known := connected, rig.spawn("sleep", 600))
    known.note_probe(connected.listed)
    if by_the_next_agent:
        (known := connections.Connections()).restore(connected.record())
    connected.server.stop()
    assert known.take_losses() == []
    assert (known.cut_off, known.record()) == (set(), [])


def test_a_uid_that_has_given_up_waiting_excuses_no_later_crash(rig, connected):
    queue(connected, waiter := rig.spawn("sleep", 600))
    waiter.stop()
    connected.note_probe(connected.listed)
    connected.server.stop()
    assert len(connected.take_losses()) == 1
    assert connected.cut_off == {connected.client.pid}


@pytest.mark.parametrize("during_the_probe", [True, False])
def test_a_probe_overrules_only_the_arrivals_before_it(rig, connected, during_the_probe):
    newcomer = rig.spawn("sleep", 600)
    line = f"NEW CLIENT {newcomer.pid} from user 0: Server already exists"
    connected.note_log(f"[2026-01-02 03:00:00.700 Control 5] {line}")
    if not during_the_probe:
        connected.begin_probe()
    connected.note_probe(connected.listed)
    connected.server.stop()
    connected.take_losses()
    assert (newcomer.pid in connected.cut_off) == during_the_probe


def test_the_end_of_a_wedged_server_cuts_off_no_process_without_gpu_work(connected):
    connected.expect_end(connected.server.pid, unharmed={connected.client.pid})
    connected.server.stop()
    assert (connected.take_losses(), connected.cut_off) == ([], set())


def test_the_command_filters_follows_and_survives_a_bad_file(sim):
    sim.run()
    paths = GroupPaths(sim.root, "gone")
    old, new = event("Evicted", "at 03:00", age=3), event("GpuFault", "\x1b[2Jboom", ["a/b"])
    write_history(paths, History(events=[old, new]))
    assert sim.cli("events", "gone").stdout.count("\n") == 2
    assert sim.cli("events", "--since=2h").stdout.endswith("GpuFault  \\x1b[2Jboom (pods: a/b)\n")
    assert sim.cli("events", "gpu0").stderr == "No events.\n"
    assert [sim.cli("events", word).returncode for word in ("--since=2", "nope")] == [2, 2]

    follower = sim.start("events", "--follow", "--since=1h")
    follower.says("boom")
    (bad := GroupPaths(sim.root, "gpu0").history).write_text('{"version": 2}')
    result = sim.cli("events")
    assert (result.returncode, "format 2" in result.stderr, "boom" in result.stdout) == (1, 1, 1)
    sim.signal_daemon(SIGKILL)
    follower.says("DaemonDied")
    assert follower.output.count("boom") == 1
    assert "03:00" not in follower.output
    assert bad.with_name("gpu0.json.unread.1").read_text() == '{"version": 2}'


def test_an_event_names_the_pod_of_a_process_that_no_sample_has_seen(rig, pod_cgroups):
    uid, statuses = str(uuid4()), [{"containerID": f"containerd://{'a' * 64}"}]
    pod = {"metadata": {"uid": uid}, "status": {"containerStatuses": statuses}}
    client = rig.spawn(*pod_cgroups.enter(pod), "sh", "-c", "echo running; exec sleep 600")
    client.says("running")
    directory = SimpleNamespace(paths=SimpleNamespace(name="gpu0"))
    recorder = EventRecorder(
        directory,
        log,
        lambda: [Tenant(uid=uid, namespace="team", name="new", mps=True, share=Limits())],
    )
    recorder.record("GpuFault", "a fatal GPU error", [client.pid])
    assert recorder.unposted[0].pods == ["team/new"]


@pytest.mark.parametrize("canaries", [(), (os.getpid(),)], ids=["a job", "a canary"])
def test_a_server_makes_way_for_a_user_who_came_before_any_probe_had_listed_it(rig, canaries):
    server, found = rig.spawn("sleep", 600), connections.Connections()
    prefix = "[2026-01-01 00:00:00.000 Control 1] "
    found.note_log(
        f"{prefix}NEW SERVER {server.pid}: Ready\n"
        f"{prefix}NEW CLIENT {os.getpid()} from user 7: Server is not ready, push client\n",
        canaries,
    )
    found.note_probe([Server(server.pid, "ACTIVE", limits=Limits())])
    server.stop()
    assert found.take_losses() == []
