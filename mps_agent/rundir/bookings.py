"""This module keeps a host's bookings, as rows in the lock table of each group."""

import contextlib
import functools
import pwd
from pathlib import Path

from mps_agent.linux.lock_table import LockTable
from mps_agent.model.status import HostBooking


def open_table(path: Path) -> LockTable:
    return LockTable(path, columns=4)


def enter(table: LockTable, booking: HostBooking) -> None:
    table.write(booking.number, [booking.uid, booking.pid, booking.memory_mib, booking.waits])


def entries(table: LockTable) -> list[HostBooking]:
    """Return the bookings of others, oldest first. Looking up their users can block."""
    return [
        HostBooking(number, uid, pid, mib, bool(waits), user_name(uid))
        for number, (uid, pid, mib, waits) in table.read().items()
    ]


def read_bookings(path: Path) -> list[HostBooking]:
    """Return a group's bookings, or none if they cannot be read just now."""
    with contextlib.suppress(OSError), contextlib.closing(open_table(path)) as table:
        return entries(table)
    return []


@functools.lru_cache(1024)
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def is_user(name: str) -> bool:
    with contextlib.suppress(KeyError, ValueError):
        return bool(pwd.getpwnam(name))
    return False
