"""This module walks directory trees that other users made, however deep they are."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def walk_bottom_up(top: Path) -> Iterator[tuple[int, str, os.stat_result]]:
    """Yield everything at or below `top`, as its parent's descriptor, its name and its status.

    A directory comes after its contents. The walk holds one descriptor and does not recurse. It
    follows no symlink, enters no other file system, and raises OSError if its place is moved.
    """
    here = os.open(top.parent, os.O_RDONLY | os.O_DIRECTORY)
    # For each open level: its name, its status, and the names in it that are still to visit.
    levels = [("", os.fstat(here), [top.name])]
    try:
        while len(levels) > 1 or levels[0][2]:
            name, found, remaining = levels[-1]
            if not remaining:
                levels.pop()
                here = _change_to(here, "..", levels[-1][1])
                yield here, name, found
                continue
            child = remaining.pop()
            try:
                status = os.lstat(child, dir_fd=here)
            except FileNotFoundError:
                continue
            if stat.S_ISDIR(status.st_mode) and status.st_dev == found.st_dev:
                here = _change_to(here, child, status)
                levels.append((child, status, os.listdir(here)))
            else:
                yield here, child, status
    finally:
        os.close(here)


def _change_to(here: int, name: str, expected: os.stat_result) -> int:
    there = os.open(name, _DIRECTORY, dir_fd=here)
    if not os.path.samestat(os.fstat(there), expected):
        os.close(there)
        raise OSError(errno.EBUSY, "a directory was moved while it was being read")
    os.close(here)
    return there


def remove_tree(top: Path, empty_files: bool = False) -> None:
    """Remove a tree. With `empty_files`, also free the space of files that are still open."""
    for parent, name, found in walk_bottom_up(top):
        with contextlib.suppress(FileNotFoundError):
            if stat.S_ISDIR(found.st_mode):
                os.rmdir(name, dir_fd=parent)
                continue
            if empty_files and stat.S_ISREG(found.st_mode):
                _empty(parent, name, found)
            os.unlink(name, dir_fd=parent)


def _empty(parent: int, name: str, expected: os.stat_result) -> None:
    fd = os.open(name, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
    try:
        found = os.fstat(fd)
        # Another link would mean that the file also lives outside the tree.
        if os.path.samestat(found, expected) and found.st_nlink == 1:
            os.ftruncate(fd, 0)
    finally:
        os.close(fd)
