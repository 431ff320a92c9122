"""Figures, and the few ways of taking them."""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass

import psutil

from tests.testbed.cgroups import scratch_cgroup
from tests.testbed.rig import Rig
from tests.testbed.waiting import eventually

HEADING = "| Figure | Measured | Floor | Ratio | Target |\n|---|---|---|---|---|"
IMPORTS = "import typer, psutil, pynvml"


@dataclass
class Figure:
    name: str
    value: float
    unit: str
    floor: float | None = None
    floor_name: str = ""
    at_most: float | None = None
    ratio_at_most: float | None = None

    @property
    def met(self):
        if self.ratio_at_most:
            return self.value <= self.ratio_at_most * self.floor
        return self.at_most is None or self.value <= self.at_most

    def __str__(self):
        def amount(value):
            return f"{value:.{0 if value >= 100 else 1 if value >= 2 else 2}f} {self.unit}"

        floor = f"{amount(self.floor)}, {self.floor_name}" if self.floor else ""
        ratio = f"{self.value / self.floor:.2f}" if self.floor else ""
        target = f"{self.ratio_at_most:g}x" if self.ratio_at_most else ""
        target = f"{self.at_most:g} {self.unit}" if self.at_most is not None else target
        target += "" if self.met else " MISSED"
        return f"| {self.name} | {amount(self.value)} | {floor} | {ratio} | {target} |"


def host(driver="550"):
    """A rig whose root is on a tmpfs, as /run is. On ext4, each replaced file starts a write."""
    rig = Rig(driver)
    rig.small_root("size=512m")
    return rig


def stopwatch():
    began = time.perf_counter()
    return lambda: (time.perf_counter() - began) * 1000


def timed(argv, **options):
    elapsed = stopwatch()
    subprocess.run(argv, check=True, stdout=subprocess.DEVNULL, **options)
    return elapsed()


def python(code):
    return timed([sys.executable, "-c", code], env={})


def medians(rounds, *measurements):
    """Interleaved, so that a noisy moment hits all alike. The first round only warms caches."""
    rows = [[measure() for measure in measurements] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*rows[1:], strict=True)]


def p99(values):
    return statistics.quantiles(values, n=100)[98]


def resident_mib(pid):
    return psutil.Process(pid).memory_info().rss / 2**20


def proportional_mib(keeper):
    """The memory of a keeper and its agent, with each shared page divided among its users."""
    pids = {keeper.pid, keeper.agent_pid}
    return sum(psutil.Process(pid).memory_full_info().pss for pid in pids) / 2**20


def interpreter_mib():
    code = "print(open('/proc/self/statm').read().split()[1])"
    return int(subprocess.check_output([sys.executable, "-c", code])) / 256


def cpu_percents(seconds, *families):
    """Of one core, for each list of processes and the children that they reap meanwhile."""

    def used():
        return [sum(sum(psutil.Process(p).cpu_times()[:4]) for p in pids) for pids in families]

    before = used()
    time.sleep(seconds)
    return [(new - old) / seconds * 100 for old, new in zip(before, used(), strict=True)]


@contextlib.contextmanager
def cpu_counter():
    """Yield a command's prefix, and a cgroup's file that counts its CPU time to the nanosecond.

    All such commands run on the same core, so that a noisy moment hits them alike.
    """
    with scratch_cgroup("cpuacct") as cgroup:
        core = max(os.sched_getaffinity(0))
        enter = f'echo $$ >{cgroup}/cgroup.procs && exec taskset -c {core} "$@"'
        yield ("sh", "-c", enter, "-"), cgroup / "cpuacct.usage"


def counted_percents(seconds, counters):
    """Return the percentage of one core that each counter counts in the next seconds."""
    before = [int(each.read_text()) for each in counters]
    time.sleep(seconds)
    used = [int(each.read_text()) - at for each, at in zip(counters, before, strict=True)]
    return [nanoseconds / 1e7 / seconds for nanoseconds in used]


def soon(condition):
    return eventually(condition, pause=0.001)
