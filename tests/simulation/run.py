"""One seed is one host's life: bursts of overlapping faults, each followed by a check."""

import asyncio
import collections
import logging
from random import Random

from mps_agent.service.logs import log
from tests.simulation.clock import SimulatedLoop
from tests.simulation.faults import FAULTS, NothingToStrike
from tests.simulation.host import Host
from tests.simulation.world import Breach

FAULTS_PER_SEED = 100
PAUSES = (0, 0.001, 0.01, 0.05, 0.3, 1, 3)  # between two faults of a burst


class _Story(logging.Handler):
    def __init__(self, world):
        super().__init__()
        self._world = world

    def emit(self, record):
        self._world.tell(f"    agent {getattr(record, 'group', '')}: {self.format(record)}")
        self._world.require("internal error" not in record.getMessage(), "no internal error")


def play(seed):
    """Return the story of a seed, and how often each fault struck. Raises Breach."""
    random = Random(seed)
    host = Host(random, has_tenants=random.random() < 0.4, exclusive=random.random() < 0.3)
    world = host.world
    handler, level, propagate = _Story(world), log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
            done = runner.run(_live(host))
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
    if world.breaches:
        first = next(n for n, line in enumerate(world.story) if "BREACH" in line)
        raise Breach("\n".join(world.story[: first + 1]))
    return world.story, done


async def _live(host):
    world, random, done = host.world, host.world.random, collections.Counter()
    await host.start_agent()
    await host.settle()
    faults = [each for each in FAULTS if host.has_tenants or not each.needs_tenants]
    faults = [each for each in faults if not (host.has_tenants and each.needs_host)]
    while done.total() < FAULTS_PER_SEED and not world.breaches:
        for _ in range(min(random.randint(1, 15), FAULTS_PER_SEED - done.total())):
            (fault,) = random.choices(faults, [FAULTS[each] for each in faults])
            node = random.choice(host.nodes)
            if fault.needs_group and not node.group:
                continue
            node.world.tell(fault.__name__)
            try:
                await fault(node, random)
            except NothingToStrike:
                world.story.pop()
                continue
            done[fault.__name__] += 1
            await asyncio.sleep(random.choice(PAUSES))
        await host.settle()

    for node in host.nodes:
        node.excuse_the_end()
    supervised = [node.world for node in host.nodes if node.group]
    await host.manager.close()
    left = [each for each in supervised if each.daemon or each.servers or each.exclusive]
    world.require(not left, "the end leaves nothing")
    host.kill_agent()
    return done
