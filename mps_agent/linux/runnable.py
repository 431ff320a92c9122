"""This module measures the time in which processes could run, which is what a deadline counts.

A process that waits for a CPU is starved, not hung, and replacing it would cure nothing. The
keeper uses this module, so it imports only `os`.
"""

import os

_DISK_WAIT_COUNTS = 1 / 3  # it may be a slow disk, or a driver that never returns


class RunnableTime:
    """This clock runs slower while one of its processes is kept from running."""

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
