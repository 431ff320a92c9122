"""The working tree beside the last release, both installed in the same way."""

import contextlib
import functools
import shutil
import statistics
import subprocess
import sys
import time
from signal import SIGKILL

from mps_agent.model.text import count
from mps_agent.supervisor.machine import STABLE_AFTER
from tests.benchmarks.delivery import pod_starts
from tests.benchmarks.measure import (
    Figure,
    counted_percents,
    cpu_counter,
    medians,
    p99,
    resident_mib,
    stopwatch,
)
from tests.benchmarks.supervision import LIMITS, launch
from tests.testbed import parts, release
from tests.testbed.cluster import Cluster
from tests.testbed.dra import GATE, DraNode, grant_driver
from tests.testbed.images import build_release_image
from tests.testbed.node import Node
from tests.testbed.rig import Rig

IDLE_SECONDS = 60


@functools.cache
def programs():
    """Return the command lines of the working tree and of the release."""
    old = release.program(release.LAST)
    old_site, site = release.home(release.LAST) / "site", parts.PARTS / "working-tree"
    shutil.rmtree(site, ignore_errors=True)
    shutil.copytree(parts.REPO / "mps_agent", site / "mps_agent")
    shutil.copytree(old_site / "bin", site / "bin")
    subprocess.run([sys.executable, "-m", "compileall", "-q", site, old_site], check=True)
    return tuple(str(word).replace(str(old_site), str(site)) for word in old), old


def beside(name, unit, new, old):
    return Figure(name, new, unit, old, release.LAST, ratio_at_most=1.05)


def bench_launch():
    for gpus in (1, 8):
        times = medians(41, *(functools.partial(launch, gpus, each) for each in programs()))
        yield beside(f"Launch to ready, {count(gpus, 'GPU')}", "ms", *times)


def bench_recovery():
    def kill_daemon(rig):
        time.sleep(STABLE_AFTER / 2)  # with the other version's turn, this is no crash loop
        old, elapsed = rig.signal_daemon(SIGKILL), stopwatch()
        rig.replaced(old, pause=0.0005)
        return elapsed()

    def kill_agent(rig):
        (agent := rig.started[-1]).stop(SIGKILL)
        elapsed = stopwatch()
        rig.spawn(*agent.args)
        rig.wait("ready", pause=0.002)
        return elapsed()

    with contextlib.closing(Rig("550")) as new, contextlib.closing(Rig("550")) as old:
        for rig, program in zip((new, old), programs(), strict=True):
            rig.run(*LIMITS, program=program)
        for name, kill in (
            ("SIGKILL of the daemon to limits back", kill_daemon),
            ("Launch after an agent's crash, to ready", kill_agent),
        ):
            yield beside(
                name, "ms", *medians(61, *(functools.partial(kill, r) for r in (new, old)))
            )


def bench_idle():
    """Both versions run at once."""
    for gpus in (1, 8):
        with contextlib.ExitStack() as stack:
            counters, agents = [], []
            for program in programs():
                prefix, counter = stack.enter_context(cpu_counter())
                rig = stack.enter_context(contextlib.closing(Rig("550")))
                rig.gpus(gpus)
                agents.append(rig.run(*LIMITS, program=program, prefix=prefix))
                rig.heartbeats(3, f"gpu{gpus - 1}")
                time.sleep(1)  # so that neither runs in the caches that the other has just warmed
                counters.append(counter)
            percents = [each / gpus for each in counted_percents(IDLE_SECONDS, counters)]
            yield beside(f"Idle CPU per GPU, of {gpus}", "%", *percents)
            memory = (resident_mib(agent.pid) for agent in agents)
            yield beside(f"`run` resident, {count(gpus, 'GPU')}", "MiB", *memory)


def bench_prepare():
    """Each version has its own node, and they take turns. Half of the claims raise a ceiling."""
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(contextlib.closing(Cluster(GATE)))
        grant_driver(cluster)
        drivers = []
        for program in programs():
            rig = stack.enter_context(contextlib.closing(Rig("550")))
            rig.gpus(8)
            drivers.append(stack.enter_context(DraNode(rig, cluster, program=program)))
            drivers[-1].offers(*range(8))

        def prepare(driver, number):
            claim, _ = driver.allocate((number % 8, {"memory": f"{100 + number // 16 * 10}Mi"}))
            elapsed = stopwatch()
            assert not driver.prepare(claim).error
            return elapsed()

        rows = [[prepare(driver, number) for driver in drivers] for number in range(400)]
    new, old = zip(*rows, strict=True)
    yield beside("DRA prepare, median", "ms", statistics.median(new), statistics.median(old))
    yield Figure("DRA prepare, p99", p99(new), "ms", p99(old), release.LAST)


def bench_pod_start():
    """One kubelet runs each version in turn. A pod without `mps` shows the noise."""
    with contextlib.closing(Node()) as node:
        node.start()
        node.import_image(build_release_image(node.box, release.LAST))
        old = pod_starts(node, 9, f"image.tag={release.LAST}", chart=release.chart(release.LAST))
        new = pod_starts(node, 9)
    for how, *times in zip(("without `mps`", "CSI", "hostPath"), new, old, strict=True):
        yield Figure(f"A pod's start, {how}", times[0], "ms", times[1], release.LAST, None, 1.15)
