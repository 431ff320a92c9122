"""This module holds an agent and its daemons to 50m of CPU, on a core that is kept busy."""

import contextlib
import os
from uuid import uuid4

from tests.chaos import journal
from tests.chaos.checks import IN_FORCE, LIMITS, require
from tests.testbed import parts
from tests.testbed.cgroups import scratch_cgroup
from tests.testbed.cluster import reservation_pod
from tests.testbed.rig import Rig
from tests.testbed.waiting import eventually

PATIENCE = 600
CORE = max(os.sched_getaffinity(0))


class Starvation:
    """A hog and its victims share one core.

    A victim gets about a five-hundredth of what the hog does, as a request of 1m on a full node.
    """

    def __init__(self, rig, parent):
        self._rig, self._parent = rig, parent
        (parent / "cpu.shares").write_text("262144")  # the most
        (parent / "victims").mkdir()
        (parent / "victims/cpu.cfs_quota_us").write_text("5000")
        (parent / "victims/cpu.shares").write_text("2")

    def prefix(self, cgroup="victims"):
        """Return the words that start a command in a cgroup, and on the core."""
        enter = f'echo $$ >{self._parent / cgroup}/cgroup.procs && exec taskset -c {CORE} "$@"'
        return "sh", "-c", enter, "-"

    def add(self, pid):
        (self._parent / "victims/cgroup.procs").write_text(str(pid))
        self._rig.spawn("taskset", "--all-tasks", "--pid", "--cpu-list", CORE, pid).wait()

    @contextlib.contextmanager
    def hog(self):
        journal.note(f"{self._rig.root}: starvation")
        hog = self._rig.spawn(*self.prefix("."), "sh", "-c", "while :; do :; done")
        try:
            yield
        finally:
            hog.kill()


@contextlib.contextmanager
def _starving():
    parts.require_confinement()  # The hog's weight then counts only below the confinement's cap.
    with scratch_cgroup("cpu") as cgroup, contextlib.closing(Rig("550")) as rig:
        yield Starvation(rig, cgroup), rig


def starve_under_a_keeper(cluster, heartbeats):
    """Start a reservation in starvation, and require that its first agent stays its only one."""
    with _starving() as (starvation, rig):
        pod = cluster.create(reservation_pod(group := str(uuid4())))
        with starvation.hog():
            keeper = cluster.reserve(rig, pod, prefix=starvation.prefix())
            eventually(lambda: keeper.agent_pid != keeper.pid, timeout=PATIENCE)
            agent = keeper.agent_pid
            rig.wait("ready", group, timeout=3600)
            rig.heartbeats(heartbeats, group, timeout=PATIENCE)
        status = rig.wait("ready", group)
        require((status["agent_pid"], status["restarts"]) == (agent, 0), "no false restart")


def starve(gpus, heartbeats):
    """Starve an agent for some heartbeats, and return its slowest probe in seconds."""
    with _starving() as (starvation, rig):
        rig.gpus(gpus)
        agent, groups = rig.run(*LIMITS), [f"gpu{index}" for index in range(gpus)]
        daemons = [rig.wait("ready", group)["daemon_pid"] for group in groups]
        for pid in (agent.pid, *daemons):
            starvation.add(pid)
        with starvation.hog():
            seen = [rig.heartbeats(1, timeout=PATIENCE) for _ in range(heartbeats)]
        found = [rig.wait("ready", group) for group in groups]
        require([status["daemon_pid"] for status in found] == daemons, "no false restart")
        require(all(status["limits"] == IN_FORCE for status in found), "limits stay")
        return max(status["probe_seconds"] or 0 for status in seen)
