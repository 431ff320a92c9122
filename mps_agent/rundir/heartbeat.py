"""This module measures the age of a heartbeat on a clock that nobody can set."""

import functools
import math
import time
from datetime import UTC, datetime


@functools.cache
def _namespace_offset() -> float:
    try:
        with open("/proc/self/timens_offsets") as offsets:
            _, seconds, nanoseconds = offsets.readline().split()
    except (FileNotFoundError, ValueError):  # before Linux 5.6
        return 0.0
    return int(seconds) + int(nanoseconds) / 1e9


def node_monotonic() -> float:
    """Return the node's monotonic clock, which is the same in every container."""
    return time.monotonic() - _namespace_offset()


def heartbeat_age(updated_at: datetime | None, updated_monotonic: float | None) -> float:
    """Return the seconds since a live agent wrote a file. Older agents give only the wall clock."""
    if updated_monotonic is not None:
        return abs(node_monotonic() - updated_monotonic)
    return abs(wall_clock_age(updated_at))


def wall_clock_age(then: datetime | None) -> float:
    return (datetime.now(UTC) - then).total_seconds() if then else math.inf
