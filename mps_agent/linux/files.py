"""This module replaces files atomically, and shows whether their writer is still alive."""

import contextlib
import errno
import fcntl
import os
import stat
import struct
from pathlib import Path

from mps_agent.linux.shortage import raise_if_shortage
from mps_agent.linux.trees import remove_tree

_FLOCK = struct.Struct("hhqqi4x")


def try_lock(fd: int) -> bool:
    """Take a write lock that lasts until the descriptor closes, at the latest by death."""
    try:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
    except (BlockingIOError, PermissionError):
        return False
    return True


def is_locked(fd: int) -> bool:
    """Test the lock without taking it, so that a reader never gets in a writer's way."""
    found = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_RDLCK, 0, 0, 0, 0))
    return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)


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
    import socket  # here, since the gate and `status` start faster without it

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
