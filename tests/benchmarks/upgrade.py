"""A rolling upgrade on the real kubelet, with a simulated client and the image already pulled."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil

from mps_agent.model.paths import GroupPaths
from mps_agent.rundir.lock import is_locked
from tests.benchmarks.measure import Figure, interpreter_mib, resident_mib
from tests.testbed.node import Node
from tests.testbed.rollout import SECTIONS, Rollout


def longest_gap(holds, until):
    """Return the longest time in which the condition did not hold, in seconds."""
    last, longest = time.monotonic(), 0
    while not until():
        if holds():
            longest, last = max(longest, time.monotonic() - last), time.monotonic()
        time.sleep(0.005)
    return longest


def start_pods(rollout, until):
    """Start one pod after another. Return the seconds that each took, or None if it failed."""
    node, starts = rollout.node, []
    while not until():
        began, pod = time.monotonic(), node.create(rollout.client_pod())
        phase = node.until(pod, lambda found: found["status"]["phase"].replace("Pending", ""))
        starts.append(time.monotonic() - began if phase == "Running" else None)
        node.delete(pod, grace=1)
    return starts


def bench_upgrade():
    with closing(Node()) as node, ThreadPoolExecutor(2) as pool:
        node.start()
        for component in SECTIONS:
            rollout = Rollout(node, component)
            rollout.helm()
            client = rollout.start_client()
            name = rollout.group_of(client)["name"]

            def is_supervised(name=name):
                paths = GroupPaths(node.root, name)
                return is_locked(paths) and node.group(name)["limits_verified_at"]

            gaps, starts = [], []
            for version in "abc":
                upgrade = pool.submit(rollout.helm, f"podLabels.version={version}")
                newcomers = pool.submit(start_pods, rollout, upgrade.done)
                gaps.append(longest_gap(is_supervised, upgrade.done))
                upgrade.result()
                starts += newcomers.result()
            assert rollout.restarts(client) == 0
            yield Figure(f"Unsupervised in an upgrade, {component}", max(gaps), "s", at_most=5)
            served = [seconds for seconds in starts if seconds]
            yield Figure(
                f"Slowest of {len(starts)} new pods meanwhile, {component}", max(served), "s"
            )
            yield Figure(
                f"Of those, rejected by the kubelet, {component}", len(starts) - len(served), ""
            )

            rollout.until(lambda rollout=rollout: len(rollout.old_pods()) == 1)
            (keeper,) = node.pids(rollout.old_pods()[0], "mps-agent")
            inside = psutil.Process(int((node.box.work / "pid/init").read_text())).children(True)
            (pid,) = (each.pid for each in inside if _inner_pid(each.pid) == keeper)
            name = f"A replaced pod's keeper, {component}"
            yield Figure(name, resident_mib(pid), "MiB", interpreter_mib(), "Python", at_most=15)
            rollout.end(client)
            node.uninstall()
            rollout.until(lambda: "control.py" not in node.run("ps", "-eo", "args"))


def _inner_pid(pid):
    """Return a process's pid in the sandbox's PID namespace."""
    try:
        with open(f"/proc/{pid}/status") as status:
            return next(int(line.split()[2]) for line in status if line.startswith("NSpid"))
    except OSError:
        return None
