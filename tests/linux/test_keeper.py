"""The keeper, around a real `reserve` with a simulated server and a live client."""

import os
import resource
import subprocess
import sys
from signal import SIGCONT, SIGKILL, SIGSTOP
from uuid import uuid4

import psutil
import pytest

from mps_agent.linux.clock import RunnableTime
from mps_agent.linux.keeper import must_exit
from tests.testbed.cgroups import scratch_cgroup
from tests.testbed.cluster import reservation_pod
from tests.testbed.waiting import alive, eventually


@pytest.fixture
def kept(sim, cluster):
    """A reservation's keeper, with its pod, its group and a client."""
    pod = cluster.create(reservation_pod(group := str(uuid4())))
    keeper = cluster.reserve(sim, pod)
    keeper.pod, keeper.group, keeper.first = pod, group, sim.wait("ready", group)
    keeper.client = sim.client(group=group)
    sim.wait(group=group, until=lambda status: status["clients"])
    return keeper


def next_agent(rig, keeper, state="ready"):
    old = keeper.first["agent_pid"]
    return rig.wait(state, keeper.group, until=lambda status: status["agent_pid"] != old)


@pytest.mark.parametrize(("number", "how"), [(SIGKILL, "by signal 9"), (SIGSTOP, "no life")])
def test_a_client_runs_through_the_agents_end(sim, kept, number, how):
    os.kill(kept.first["agent_pid"], number)
    status = next_agent(sim, kept)
    assert (status["daemon_pid"], status["servers"]) == (
        kept.first["daemon_pid"],
        kept.first["servers"],
    )
    assert (kept.poll(), kept.client.poll()) == (None, None)
    (event,) = sim.events(kept.group)
    assert event["code"] == "AgentRestarted"
    assert how in event["message"]

    # The daemon is the keeper's child now, and must neither linger nor keep its exit status.
    sim.signal_daemon(SIGKILL, kept.group)
    eventually(lambda: not psutil.pid_exists(status["daemon_pid"]))
    kept.client.stop()
    sim.replaced(status, kept.group)
    assert (kept.stop(), sim.processes()) == (0, [])


def test_an_agent_that_dies_in_a_drain_is_followed_by_one_that_drains(sim, cluster, kept):
    cluster.delete(kept.pod, 600)
    kept.terminate()
    sim.wait("stopping", kept.group, "waiting for 1 client")
    os.kill(kept.first["agent_pid"], SIGKILL)
    next_agent(sim, kept, "stopping")
    sim.heartbeats(2, kept.group)
    assert kept.client.poll() is None
    kept.client.stop()
    assert (kept.wait(30), sim.processes()) == (0, [])


def test_a_stopped_agent_still_reaps_at_a_delete(sim, cluster, kept):
    os.kill(kept.first["agent_pid"], SIGSTOP)
    cluster.delete(kept.pod)
    assert kept.stop() == 0
    assert "the last agent" not in kept.output
    assert not alive(kept.first["servers"][0]["pid"])


def test_an_agent_without_credentials_adopts_the_daemon_and_says_why(sim, kept):
    config = sim.dir / "kubeconfig"
    config.rename(away := sim.dir / "away")
    os.kill(kept.first["agent_pid"], SIGKILL)
    assert "cannot load Kubernetes credentials" in next_agent(sim, kept, "degraded")["reason"]
    away.rename(config)
    assert next_agent(sim, kept)["daemon_pid"] == kept.first["daemon_pid"]
    assert kept.client.poll() is None


def test_an_agent_that_cannot_start_again_ends_no_client(sim, kept):
    # Without the record of the last setup, the next agent has nothing to adopt, and exits.
    needed = [sim.dir / "kubeconfig", sim.root / kept.group / "gpu.json"]
    os.kill(kept.first["agent_pid"], SIGSTOP)
    hidden = [path.rename(sim.dir / f"{path.name}.hidden") for path in needed]
    os.kill(kept.first["agent_pid"], SIGKILL)
    eventually(lambda: kept.output.count("mps-agent: cannot load Kubernetes credentials") >= 2)
    for path, moved in zip(needed, hidden, strict=True):
        moved.rename(path)
    assert next_agent(sim, kept)["daemon_pid"] == kept.first["daemon_pid"]
    assert kept.client.poll() is None


def test_a_leaking_agent_is_ended_and_its_daemon_has_none_of_its_limits(rig, cluster):
    keeper = cluster.reserve(rig, cluster.create(reservation_pod(group := str(uuid4()))))
    keeper.group, keeper.first = group, rig.wait("ready", group)
    (leak := rig.nvml / "leak").write_text("150")
    assert "grew to" in rig.event("AgentRestarted", group)["message"]
    leak.unlink()
    daemon = psutil.Process(next_agent(rig, keeper)["daemon_pid"])
    assert daemon.pid == keeper.first["daemon_pid"]
    for limit in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
        assert daemon.rlimit(limit) == resource.getrlimit(limit)


def test_the_agent_ends_with_its_keeper(kept):
    kept.stop(SIGKILL)
    eventually(lambda: not alive(kept.first["agent_pid"]))


@pytest.mark.parametrize("words", ["reserve --no-such-option", "device-plugin --vgpu=0", "reserve"])
def test_bad_usage_exits_2(sim, words):
    assert sim.cli(*words.split()).returncode == 2


def test_when_the_keeper_ends_with_its_agent():
    cases = [
        (s, stop, kids) for s in (0, 1, -9) for stop in (False, True) for kids in (False, True)
    ]
    assert [case for case in cases if not must_exit(*case)] == [
        (1, False, True),
        (-9, False, False),
        (-9, False, True),
        (-9, True, True),
    ]


def test_the_keeper_imports_only_its_clock():
    code = "import sys, mps_agent.linux.keeper; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"asyncio", "logging", "msgspec", "threading", "typer"}
    assert {name for name in loaded if name.startswith("mps_agent.linux.")} == {
        "mps_agent.linux.keeper",
        "mps_agent.linux.clock",
    }


def test_a_starved_process_is_charged_only_the_cpu_that_it_got(rig):
    busy = rig.spawn("sh", "-c", "while :; do :; done")
    with scratch_cgroup("cpu") as cgroup:
        (cgroup / "cpu.cfs_quota_us").write_text("5000")
        (cgroup / "cgroup.procs").write_text(str(busy.pid))
        clock, process = RunnableTime(busy.pid), psutil.Process(busy.pid)
        eventually(lambda: clock.count(3600) == 0)
        before = sum(process.cpu_times()[:2])
        eventually(lambda: sum(process.cpu_times()[:2]) > before + 0.02)
        assert 0 < clock.count(3600) <= sum(process.cpu_times()[:2])
    busy.send_signal(SIGSTOP)
    eventually(lambda: clock.count(3600) == 3600)
    busy.send_signal(SIGCONT)
