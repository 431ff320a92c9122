"""Reads, replaces and removes files in directories that others can write to.

A file that the agent publishes stays locked, so that readers can tell whether its writer lives.
"""

import contextlib
import errno
import fcntl
import itertools
import os
import stat
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from mps_agent.model.errors import AgentError, raise_if_shortage

FLOCK = struct.Struct("hhqqi4x")


def try_lock(fd: int) -> bool:
    """Take a write lock that lasts until the descriptor closes, at the latest by death."""
    try:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
    except (BlockingIOError, PermissionError):
        return False
    return True


def is_locked(fd: int) -> bool:
    """Test the lock without taking it, so that a reader never gets in a writer's way."""
    found = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, FLOCK.pack(fcntl.F_RDLCK, 0, 0, 0, 0))
    return bool(FLOCK.unpack(found)[0] != fcntl.F_UNLCK)


def bequeath(fd: int) -> None:
    """Pass a descriptor, and so its locks, to the command that this process will become."""
    # Scripts redirect the low numbers at will. Unlike `os.dup`, this copy is inherited.
    fcntl.fcntl(fd, fcntl.F_DUPFD, 100)


def is_at(fd: int, path: Path) -> bool:
    """Say whether `path` still names the open file."""
    try:
        return os.path.samestat(os.fstat(fd), os.lstat(path))
    except OSError:
        return False


def has_live_writer(path: Path) -> bool:
    """Say whether a process, even a hung one, holds a write lock on the file."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        raise_if_shortage(error)
        return False
    try:
        return is_locked(fd)
    finally:
        os.close(fd)


def inode_of(path: Path) -> str | None:
    """Identify a file in a way that is the same through any mount, in any container."""
    try:
        found = path.stat()
    except OSError:
        return None
    return f"{found.st_dev}:{found.st_ino}"


def socket_inode(path: Path) -> int | None:
    try:
        found = os.lstat(path)
    except OSError:
        return None
    return found.st_ino if stat.S_ISSOCK(found.st_mode) else None


def is_listening(path: Path) -> bool:
    """Say whether a process, even a hung one, holds the socket."""
    if not socket_inode(path):
        return False
    import socket  # here, since `status` starts faster without it

    # The wrong type on purpose: the kernel's refusal tells, and the holder notices nothing.
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(os.fspath(path)) == errno.EPROTOTYPE


def remove(path: Path) -> None:
    """Remove whatever is there, following no symlink."""
    try:
        path.unlink(missing_ok=True)
    except IsADirectoryError:
        remove_tree(path)


def draft_of(path: Path) -> Path:
    """Return where a file's next content is written first."""
    return path.with_name(f".{path.name}.new")


def point(link: Path, target: str) -> None:
    """Make a symlink lead to the target, without a moment in which it is missing."""
    with contextlib.suppress(OSError):
        if os.readlink(link) == target:
            return
    draft = draft_of(link)
    remove(draft)
    draft.symlink_to(target)
    if not link.is_symlink():  # the kubelet makes a missing subPath, as a directory
        remove(link)
    draft.replace(link)


class LiveFile:
    """The writer keeps this file locked, so that readers can tell a live report from an old one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._draft = draft_of(path)
        self._fd: int | None = None

    def write(self, data: bytes) -> None:
        remove(self._draft)
        # Private until locked: anyone who can open a file can lock it first.
        fd = os.open(self._draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            try_lock(fd)
            if os.write(fd, data) != len(data):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            os.fchmod(fd, 0o644)
            os.replace(self._draft, self._path)
        except OSError:
            os.close(fd)
            with contextlib.suppress(OSError):
                self._draft.unlink()
            raise
        self.close()
        self._fd = fd

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None


def replace(path: Path, data: bytes) -> None:
    with contextlib.closing(LiveFile(path)) as file:
        file.write(data)


def read_live(path: Path, limit: int) -> tuple[bytes, bool]:
    """Return a `LiveFile`'s content, and whether its writer is alive."""
    while True:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            alive = is_locked(file.fileno())
            found = os.fstat(file.fileno())
            if not stat.S_ISREG(found.st_mode):
                raise OSError(errno.EINVAL, "not a regular file")
            if found.st_size > limit:
                raise OSError(errno.EFBIG, f"larger than {limit} bytes")
            if alive or found.st_nlink:  # otherwise it was replaced just as we opened it
                return file.read(limit), alive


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


def remove_tree(top: Path) -> None:
    for parent, name, found in walk_bottom_up(top):
        with contextlib.suppress(FileNotFoundError):
            if stat.S_ISDIR(found.st_mode):
                os.rmdir(name, dir_fd=parent)
            else:
                os.unlink(name, dir_fd=parent)


T = TypeVar("T")
VERSION = 1


class BadFile(AgentError):
    """A file is there, but cannot be used. The message names it."""


class _Versioned(msgspec.Struct):
    version: int = VERSION


def read_document(path: Path, shape: type[T], limit: int) -> tuple[T, bool]:
    """Return a file's content, and whether its writer is alive.

    Raises BadFile, FileNotFoundError, or the OSError of a shortage.
    """
    try:
        data, alive = read_live(path, limit)
        version = msgspec.json.decode(data, type=_Versioned).version
        if version != VERSION:
            raise BadFile(f"{path} has format {version}; read it with a newer mps-agent")
        return msgspec.json.decode(data, type=shape), alive
    except (FileNotFoundError, NotADirectoryError) as error:
        raise FileNotFoundError(error.errno, error.strerror, path) from None
    except OSError as error:
        raise_if_shortage(error)
        raise BadFile(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise BadFile(f"{path} is corrupt: {error}") from None


def read_if_there(path: Path, shape: type[T], limit: int) -> T | None:
    """Return a file's content. Raises BadFile, or the OSError of a shortage."""
    try:
        return read_document(path, shape, limit)[0]
    except FileNotFoundError:
        return None


def set_aside(path: Path) -> None:
    """Rename a bad file that is about to be replaced, so that what it holds is not lost."""
    names = (path.with_name(f"{path.name}.unread.{n}") for n in itertools.count(1))
    if os.path.lexists(path):
        path.rename(next(name for name in names if not os.path.lexists(name)))
