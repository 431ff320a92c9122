"""The agent's one clock, and measures the time in which processes could run.

The keeper uses this module, so it imports almost nothing.
"""

import functools
import os
import time

_DISK_WAIT_COUNTS = 1 / 3  # it may be a slow disk, or a driver that never returns

source = time.monotonic  # also the event loop's; a simulation puts its own loop's time here


def clock() -> float:
    """Return the seconds on a clock that nobody can set."""
    return source()


def node_monotonic() -> float:
    """Return the node's monotonic clock, which is the same in every container."""
    return clock() - _namespace_offset()


@functools.cache
def _namespace_offset() -> float:
    try:
        with open("/proc/self/timens_offsets") as offsets:
            _, seconds, nanoseconds = offsets.readline().split()
    except (FileNotFoundError, ValueError):  # before Linux 5.6
        return 0.0
    return int(seconds) + int(nanoseconds) / 1e9


class RunnableTime:
    """Runs slower while one of its processes is kept from running.

    A process that waits for a CPU is starved, not hung, and replacing it would cure nothing.
    """

    def __init__(self, *pids: int) -> None:
        self._pids = pids
        self._cpu: dict[int, float] = {}

    def count(self, elapsed: float) -> float:
        """Return how much counts of the seconds since the last call."""
        return min([elapsed, *(self._count_for(pid, elapsed) for pid in self._pids)])

    def _count_for(self, pid: int, elapsed: float) -> float:
        try:
            fields = _stat(f"/proc/{pid}")
            cpu = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
            threads = os.listdir(f"/proc/{pid}/task")
            states = {_stat(f"/proc/{pid}/task/{thread}")[0] for thread in threads}
        except (OSError, IndexError):
            return elapsed
        used = cpu - self._cpu.get(pid, cpu)
        self._cpu[pid] = cpu
        if b"R" in states:  # so a busy loop counts in full, and a wait for a CPU not at all
            return max(0.0, used)
        return elapsed * _DISK_WAIT_COUNTS if b"D" in states else elapsed


def _stat(directory: str) -> list[bytes]:
    with open(f"{directory}/stat", "rb", buffering=0) as file:
        return file.read(4096).rpartition(b")")[2].split()
