"""What it costs `exec` to find room, and how soon a queued job starts."""

import contextlib
import itertools
import statistics
import subprocess

from tests.benchmarks.measure import Figure, host, stopwatch, timed
from tests.testbed.rig import PROGRAM

JOB = "--memory-limit=1G", "--", "true"


@contextlib.contextmanager
def serving(gpus):
    with contextlib.closing(host()) as rig:
        rig.gpus(gpus)
        rig.run()
        for n in range(gpus):
            rig.wait("ready", f"gpu{n}")
        yield rig


def bench_choosing():
    with serving(1) as one, serving(8) as eight:
        for _ in range(24):
            words = "exec", "--memory-limit=2G", "--", "sh", "-c", "echo runs; exec cat"
            eight.start(*words, stdin=subprocess.PIPE).says("runs")
        pairs = [
            (
                timed([*PROGRAM, "exec", *JOB], env=eight.env),
                timed([*PROGRAM, "exec", "gpu0", *JOB], env=one.env),
            )
            for _ in range(40)
        ]
    chosen, named = map(statistics.median, zip(*pairs, strict=True))
    name = "`exec`, choosing among 8 GPUs with 24 jobs"
    yield Figure(name, chosen, "ms", named, "one named GPU", ratio_at_most=1.2)


def bench_queue():
    words = "exec", "--memory-limit=10G", "--wait", "--", "sh", "-c", "echo runs; exec cat"
    with serving(1) as rig:
        jobs = []
        for n in range(16):
            jobs.append(rig.start(*words, stdin=subprocess.PIPE))
            jobs[-1].says("waiting" if n else "runs")
        waits = []
        for running, following in itertools.pairwise(jobs):
            elapsed = stopwatch()
            running.kill()
            following.says("runs")
            waits.append(elapsed())
    yield Figure("From room to a queued job's start, slowest of 15", max(waits), "ms", at_most=1000)
