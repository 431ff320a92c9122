"""Keeps a host's bookings, as rows in a lock table for each group.

A row lasts exactly as long as the processes that wrote it.
The file stays empty. Each number is the length of a read lock, at the offset of its row and column.
So whoever can read the file can add a row, even on a read-only mount, and nothing is left to clean
up: the kernel drops a row when the last copy of its descriptor closes.
"""

import contextlib
import errno
import fcntl
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from mps_agent.linux.files import FLOCK
from mps_agent.linux.procfs import user_name
from mps_agent.model.status import HostBooking

_CELL = 1 << 33  # more than any number, since locks that touch would merge
_END = (1 << 63) - 1
MAX_LOCKS = 1 << 14  # the kernel searches them one by one


class LockTable:
    """One descriptor's view of a table. Its methods raise OSError."""

    def __init__(self, path: Path, columns: int) -> None:
        self.fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        self._columns = columns

    def close(self) -> None:
        os.close(self.fd)

    def write(self, row: int, numbers: Sequence[int]) -> None:
        """Make this the one row that the descriptor holds."""
        fcntl.fcntl(self.fd, fcntl.F_OFD_SETLK, FLOCK.pack(fcntl.F_UNLCK, 0, 0, 0, 0))
        for cell, number in enumerate(numbers, row * self._columns):
            lock = FLOCK.pack(fcntl.F_RDLCK, 0, cell * _CELL, number + 1, 0)  # 0 means "to the end"
            fcntl.fcntl(self.fd, fcntl.F_OFD_SETLK, lock)

    def read(self) -> dict[int, list[int]]:
        """Return the complete rows that other descriptors hold."""
        rows = defaultdict(list)
        for start, length in sorted(self._locks()):
            if start % _CELL == 0 and 0 < length < _CELL:
                rows[start // _CELL // self._columns].append(length - 1)
        return {row: numbers for row, numbers in rows.items() if len(numbers) == self._columns}

    def _locks(self) -> Iterator[tuple[int, int]]:
        """The kernel names any one lock in a range, so the ranges on both sides remain to ask."""
        ranges = [(0, _END)]
        for _ in range(2 * MAX_LOCKS):
            if not ranges:
                return
            low, high = ranges.pop()
            question = FLOCK.pack(fcntl.F_WRLCK, 0, low, high - low, 0)
            kind, _, start, length, _ = FLOCK.unpack(
                fcntl.fcntl(self.fd, fcntl.F_OFD_GETLK, question)
            )
            if kind != fcntl.F_UNLCK:
                yield start, length
                sides = (low, start), (start + length if length else high, high)
                ranges += [(begin, end) for begin, end in sides if begin < end]
        raise OSError(errno.ENOLCK, f"it has more than {MAX_LOCKS} locks")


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
