"""This module keeps a host's bookings, as rows in the lock table of each group."""

import contextlib
from pathlib import Path

from mps_agent.linux.lock_table import LockTable
from mps_agent.linux.users import user_name
from mps_agent.model.status import HostBooking


def open_table(path: Path) -> LockTable:
    return LockTable(path, columns=4)


def enter(table: LockTable, booking: HostBooking) -> None:
    table.write(booking.number, [booking.uid, booking.pid, booking.memory_mib, booking.waits])


def entries(table: LockTable) -> list[HostBooking]:
    """Return the bookings of others, oldest first. Looking up their users can block."""
    rows = table.read()
    names = {uid: user_name(uid) for uid in {row[0] for row in rows.values()}}
    return [
        HostBooking(number, uid, pid, mib, bool(waits), names[uid])
        for number, (uid, pid, mib, waits) in rows.items()
    ]


def read_bookings(path: Path) -> list[HostBooking]:
    """Return a group's bookings, or none if they cannot be read just now."""
    with contextlib.suppress(OSError), contextlib.closing(open_table(path)) as table:
        return entries(table)
    return []
