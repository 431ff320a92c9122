"""Whoever holds a group's lock makes, checks, repairs and removes its directory."""

import contextlib
import errno
import math
import os
import stat
from pathlib import Path
from typing import Self

from mps_agent.linux import files
from mps_agent.linux.clock import clock
from mps_agent.linux.files import is_listening
from mps_agent.linux.procfs import is_mounted
from mps_agent.model.codes import Code
from mps_agent.model.errors import AgentError, UsageError, is_shortage
from mps_agent.model.paths import MAX_PIPE_PATH, ContainerMounts, GroupPaths
from mps_agent.rundir import shm
from mps_agent.rundir.status import read_status


class GroupBusy(AgentError):
    """Another agent holds the group."""


def check_location(paths: GroupPaths) -> None:
    """Refuse a place where the daemon could not work, before anything is made."""
    length = len(os.fsencode(paths.pipe))
    if length > MAX_PIPE_PATH:
        raise UsageError(
            f"{paths.pipe} is {length} bytes long, and MPS allows {MAX_PIPE_PATH} for its sockets",
            "Choose a shorter --root or group name.",
        )
    if os.geteuid() != 0:
        return  # only root's daemon serves other users
    root = Path(os.path.realpath(paths.root))
    for directory in (*reversed(root.parents), root):
        if not os.path.isdir(directory):
            return
        if not directory.stat().st_mode & stat.S_IXOTH:
            raise UsageError(
                f"{directory} is not searchable by other users, so their clients would run "
                "without limits",
                f"Run `chmod o+x {directory}`, or choose another --root.",
            )
    found = root.stat()
    if found.st_uid != 0 or found.st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH:
        raise UsageError(
            f"{root} can be changed by other users, who could redirect what root writes there",
            f"Run `chown root {root} && chmod 755 {root}`, or choose another --root.",
        )


def is_locked(paths: GroupPaths) -> bool:
    """Say whether an agent, even a hung one, holds the group."""
    # The published files count too, since a paused agent cannot repair a deleted lock file.
    return any(map(files.has_live_writer, (paths.lock, paths.status, paths.ceiling)))


class GroupLock:
    """The lock is the right to act on a group. The kernel takes it back when its holder dies."""

    def __init__(self, paths: GroupPaths, for_containers: ContainerMounts | None = None) -> None:
        self.paths = paths
        self._mounts = for_containers
        self._lock: int | None = None
        self.held_since = math.inf
        self._made: list[Path] = []

    def __enter__(self) -> Self:
        """Hold a group that has no agent, in order to remove or rename it. Raises AgentError."""
        self.take(lock_only=True)
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def held(self) -> bool:
        return self._lock is not None and files.is_at(self._lock, self.paths.lock)

    @property
    def lost(self) -> bool:
        """Whether the group was ours, and another agent has taken it after a deletion."""
        return (
            self.held_since < math.inf and not self.held and files.has_live_writer(self.paths.lock)
        )

    def withdraw(self) -> None:
        """Act no more as the group's agent. A later `take` starts afresh."""
        self.held_since = math.inf

    def take(self, lock_only: bool = False) -> None:
        """Hold the group and, unless `lock_only`, make what is missing. It is safe to repeat."""
        paths = self.paths
        try:
            while not self.held:  # again, if the last holder removed the directory under us
                self._take_lock()
            if lock_only:
                return
            self._make(paths.pipe)
            self._make(paths.private)
            self._make(paths.logs)
            if self._mounts:
                self._prepare(self._mounts)
            elif not os.path.lexists(paths.bookings):
                files.replace(paths.bookings, b"")
                self._made.append(paths.bookings)
        except OSError as error:
            if is_shortage(error):
                raise AgentError.of(
                    Code.OUT_OF_RESOURCES, f"cannot use {paths.directory}: {error.strerror}"
                ) from error
            raise UsageError(
                f"cannot write to {paths.directory}: {error.strerror}",
                "Run as root, or choose a writable --root.",
            ) from error

    def release(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def undo(self) -> None:
        """Release the group, and remove only what `take` made."""
        for path in reversed(self._made):
            with contextlib.suppress(OSError):
                if path in (self.paths.lock, self.paths.bookings):
                    path.unlink()
                else:
                    path.rmdir()
        self.release()

    def remove(self) -> None:
        """Delete the group. The lock goes last, so that no successor loses anything."""
        if self.held:
            for path in self.paths.directory.iterdir():
                if path != self.paths.lock:
                    files.remove(path)
            self.paths.lock.unlink()
            with contextlib.suppress(OSError):  # a successor has moved in already
                self.paths.directory.rmdir()
        self.release()

    def _prepare(self, mounts: ContainerMounts) -> None:
        if mounts.shm_volume:
            files.point(self.paths.shm_link, str(mounts.shm_volume))
        elif mounts.shm:
            shm.provide(mounts.shm)
        if label := mounts.selinux_label:
            _label(label, *self.paths.daemon_directories, *filter(None, [mounts.shm]))

    def _take_lock(self) -> None:
        paths = self.paths
        self.release()
        check_location(paths)
        if self.held_since == math.inf and is_locked(paths):
            raise GroupBusy.of(Code.GROUP_BUSY, paths.name, paths.root)
        self._made.clear()
        for directory in (*reversed(paths.root.parents), paths.root):
            if not directory.exists():
                self._make(directory)
        self._make(paths.directory)
        is_new = not os.path.lexists(paths.lock)
        try:
            lock = os.open(paths.lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        except FileNotFoundError:
            return
        if not files.try_lock(lock):
            os.close(lock)
            raise GroupBusy.of(Code.GROUP_BUSY, paths.name, paths.root)
        self._lock = lock
        self.held_since = clock()
        if is_new:
            self._made.append(paths.lock)

    def _make(self, directory: Path) -> None:
        """Make a directory. One that exists keeps its inode: containers may have it mounted."""
        with contextlib.suppress(FileExistsError):
            directory.mkdir(0o755)
            if directory not in self._made:
                self._made.append(directory)
        found = directory.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
            raise UsageError(
                f"{directory} is a symlink, a file or another user's directory",
                "Remove it, or choose another --root.",
            )
        if stat.S_IMODE(found.st_mode) != 0o755:
            directory.chmod(0o755)


def _label(label: str, *directories: Path) -> None:
    """Give directories an SELinux label, which files made in them later inherit."""
    for directory in directories:
        try:
            os.setxattr(directory, "security.selinux", os.fsencode(label), follow_symlinks=False)
        except OSError as error:
            if error.errno != errno.ENOTSUP:  # this node has no SELinux
                raise UsageError(
                    f"cannot give {directory} the SELinux label {label}: {error.strerror}",
                    "Check the label, and that the agent runs as spc_t.",
                ) from error


def reason_to_keep(paths: GroupPaths, force: bool = False) -> str | None:
    """Say why the directory must stay, or return None if whoever holds its lock may delete it.

    `force` is an operator's word that no container is out of our sight.
    """
    status = read_status(paths)
    if status.reason_code == Code.STATUS_UNREADABLE and not force:
        return f"{status.reason}, so it is not known what uses it"
    if is_mounted(paths.directory):
        return "a container has mounted it"
    if status.tenants_known is not None and not force:
        return "a pod may still have it mounted. To remove it anyway, add --force"
    return None


def reason_to_keep_vacant(paths: GroupPaths) -> str | None:
    """Say why a directory must stay, although no pod carries its group's label."""
    status = read_status(paths)
    if status.reason_code == Code.STATUS_UNREADABLE:
        return f"{status.reason}, so it is not known what uses it"
    if is_listening(paths.control_socket):
        return "a daemon listens in it"
    # Containers mount the groups of other sources without any label.
    return None if status.source in (None, "reserve") else f"it belongs to `{status.source}`"
