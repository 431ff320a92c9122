"""A short run of `make simulation`, and proof that it finds bugs."""

import asyncio
import math
import subprocess
import sys
from random import Random

import pytest

from mps_agent.linux.clock import clock
from mps_agent.model.errors import AgentError
from mps_agent.rundir import admin
from tests.simulation.bugs import BUGS
from tests.simulation.clock import SimulatedLoop
from tests.simulation.faults import FAULTS
from tests.simulation.host import Host
from tests.simulation.run import play
from tests.simulation.world import Breach, Client
from tests.testbed.parts import REPO


def test_five_hundred_faults_break_no_invariant():
    played = [play(seed)[1] for seed in range(1, 6)]
    assert sum(each.total() for each in played) == 500
    assert set().union(*played) == {fault.__name__ for fault in FAULTS}


def test_an_agent_that_cannot_look_for_clients_refuses_a_plain_stop():
    async def scenario():
        host = Host(Random(1), has_tenants=False, exclusive=False)
        world = host.world
        await host.start_agent()
        await host.settle()
        client = world.add_client()
        await host.settle()
        host.kill_agent()
        world.until["shortage"] = clock() + 20
        await host.start_agent()
        with pytest.raises(AgentError, match="cannot tell yet whether gpu0 has clients"):
            await host.nodes[0].group.request(admin.Stop())
        await host.settle()
        assert (world.clients, world.breaches) == ([client], [])

    with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
        runner.run(scenario())


def test_one_missed_probe_makes_no_bystander_a_violation():
    """A client waits for a daemon that is only slow, so no process can have missed it."""

    async def scenario():
        host = Host(Random(1), has_tenants=False, exclusive=False)
        await host.start_agent()
        await host.settle()
        world, group = host.world, host.nodes[0].group
        world.daemon.hung_until = math.inf
        assert await group.until(lambda: group.status.reason_code == "DaemonNotAnswering", 10)
        world.clients.append(Client(next(world.pids), clock(), server=None))
        world.daemon.hung_until = 0
        await host.settle()
        status = world.status
        assert (len(status.other_processes), status.violations, status.restarts) == (1, [], 0)

    with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
        runner.run(scenario())


def test_mypy_holds_the_stand_ins_to_the_supervisors_protocols():
    lenient = "--allow-untyped-defs", "--allow-untyped-calls", "--no-warn-return-any"
    words = *lenient, "--follow-imports=silent", "--cache-dir=.mypy_cache/simulation"
    argv = [sys.executable, "-m", "mypy", *words, "tests/simulation/adapters.py"]
    result = subprocess.run(argv, cwd=REPO, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert "1 source file" in result.stdout


def test_a_seed_replays_exactly():
    assert play(7) == play(7) != play(8)


# The search begins at these seeds, only to save time. It goes on to the others.
LIKELY_SEEDS = {
    "a listed client is served": 11,
    "early gate": 8,
    "exclusive": 4,
    "lost server": 10,
    "mount": 11,
    "name": 5,
    "slow canary": 16,
}


@pytest.mark.slow
@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_found(monkeypatch, bug):
    patch, invariant = BUGS[bug]
    monkeypatch.setattr(*patch)
    with pytest.raises(Breach, match=f"BREACH: {invariant}$"):
        for seed in sorted(range(1, 30), key=lambda seed: seed != LIKELY_SEEDS.get(bug)):
            play(seed)
