"""This module holds an agent and its daemons to 50m of CPU, while every core is busy."""

import contextlib
import os

from chaos.cgroups import scratch_cgroup
from chaos.checks import IN_FORCE, LIMITS, require
from testbed.rig import Rig


def starve(gpus, heartbeats):
    """Starve an agent for some heartbeats, and return its slowest probe in seconds."""
    with scratch_cgroup("cpu") as cgroup, contextlib.closing(Rig("550")) as rig:
        (cgroup / "cpu.cfs_quota_us").write_text("5000")
        (cgroup / "cpu.shares").write_text("2")  # what a request of 1m gives
        rig.gpus(gpus)
        agent, groups = rig.run(*LIMITS), [f"gpu{index}" for index in range(gpus)]
        daemons = [rig.wait("ready", group)["daemon_pid"] for group in groups]
        for pid in (agent.pid, *daemons):
            (cgroup / "cgroup.procs").write_text(str(pid))
        hogs = [rig.spawn("sh", "-c", "while :; do :; done") for _ in range(os.cpu_count())]
        slowest = max(rig.heartbeats(1)["probe_seconds"] or 0 for _ in range(heartbeats))
        for hog in hogs:
            hog.kill()
        found = [rig.wait("ready", group) for group in groups]
        require([status["daemon_pid"] for status in found] == daemons, "no false restart")
        require(all(status["limits"] == IN_FORCE for status in found), "limits stay")
        return slowest
