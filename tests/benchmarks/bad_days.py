"""How soon workloads under KAI's imitation get past a reboot and past a sick GPU."""

import statistics
import time
from contextlib import closing

from tests.benchmarks.measure import Figure
from tests.testbed.kai import Kai
from tests.testbed.node import Node
from tests.testbed.sandbox import TESTBED
from tests.testbed.workloads import Workloads

ROUNDS = 3
REPLICAS = 6


def seconds_of(step):
    began = time.monotonic()
    return step(), time.monotonic() - began


def reboots(node, apps):
    """Yield the time of a first start, and then of each recovery, from the kubelet's start."""
    apps.deploy("model", REPLICAS)
    pods, seconds = seconds_of(lambda: apps.running("model", REPLICAS))
    yield seconds
    for _ in range(ROUNDS):
        node.box.inside(TESTBED / "reboot.sh")
        pods = apps.running("model", REPLICAS, other_than=pods)
        yield time.time() - (node.box.work / "pid/kubelet").stat().st_mtime
    apps.clear()


def fault(node, apps):
    """Return the time from an Xid until one of a stream of pods is bound to another GPU."""
    apps.deploy("first", gpu_fraction="0.3")
    (first,) = apps.running("first")
    sick, began = apps.gpu_of(first), time.monotonic()
    apps.xid(first, 48)
    for replicas in range(1, 30):  # too small to fill the GPU
        apps.deploy("later", replicas, gpu_fraction="0.02")
        apps.until(lambda n=replicas: sum("nodeName" in p["spec"] for p in apps.pods("later")) == n)
        if any(apps.gpu_of(pod) != sick for pod in apps.pods("later")):
            break
    else:
        raise AssertionError("every pod was sent to the sick GPU")
    seconds = time.monotonic() - began
    apps.clear()
    apps.until(lambda: node.mps("start", f"node1/{sick}").returncode == 0)
    return seconds


def figures(node):
    apps = Workloads(node)
    first, *recoveries = reboots(node, apps)
    name = f"From a node's return to the last of {REPLICAS} replicas"
    yield Figure(name, max(recoveries), "s", first, "their first start", at_most=120)
    seconds = statistics.median(fault(node, apps) for _ in range(ROUNDS))
    yield Figure("From an Xid to the first pod on another GPU", seconds, "s", at_most=20)


def bench_bad_days():
    with closing(Node()) as node:
        node.start()
        node.offer_gpus(4)
        node.helm(defaults=True)
        with closing(Kai(node)):
            yield from figures(node)
