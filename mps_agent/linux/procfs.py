"""Reads processes, their users and their mounts from /proc.

A pid alone never identifies a process, because the kernel reuses it.
"""

import contextlib
import functools
import math
import os
import pwd
import sys
from pathlib import Path

from msgspec import Struct

from mps_agent.linux.clock import clock
from mps_agent.model.errors import is_shortage, raise_if_shortage

MAX_COMMAND_LINE = 200


class Identity(Struct, frozen=True, order=True):
    """A pid and a start time name one process for as long as the machine is up."""

    pid: int
    started: int  # clock ticks since boot, which unlike psutil's time survive a clock step

    def is_running(self) -> bool:
        """Say whether the process runs. During a shortage, any process with its pid counts."""
        try:
            return identify(self.pid) == self
        except OSError:
            return exists(self.pid)


def _stat(pid: int) -> list[bytes]:
    """Return the fields from the state on, or none. Raises OSError during a shortage."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            # The command name before the last `)` may hold anything.
            return file.read(4096).rpartition(b")")[2].split()
    except OSError as error:
        raise_if_shortage(error)
        return []


def identify(pid: int) -> Identity | None:
    """Return None for a process that is gone or a zombie. Raises OSError during a shortage."""
    fields = _stat(pid)
    return None if not fields or fields[0] in b"ZX" else Identity(pid, int(fields[19]))


def parent_of(pid: int) -> int | None:
    return int(fields[1]) if (fields := _stat(pid)) else None


def is_suspended(pid: int) -> bool:
    return _stat(pid)[:1] == [b"T"]


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def output_of(pid: int) -> str | None:
    try:
        return os.readlink(f"/proc/{pid}/fd/1")
    except OSError:
        return None


_last_scan: tuple[float, dict[int, str]] = (-math.inf, {})


def outputs(not_before: float = math.inf) -> dict[int, str]:
    """Return every process's standard output. Groups that start together share one scan."""
    global _last_scan
    if _last_scan[0] < not_before:
        _last_scan = clock(), {pid: to for pid in pids() if (to := output_of(pid))}
    return _last_scan[1]


def session_of(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except OSError:
        return None


def exists(pid: int) -> bool:
    return pid > 0 and session_of(pid) is not None


def uid_of(pid: int, real: bool = False) -> int | None:
    """Return the effective or the real uid. psutil's can be forged through the process's name."""
    try:
        status = Path(f"/proc/{pid}/status").read_bytes()
        return int(status.rpartition(b"\nUid:")[2].split()[0 if real else 1])
    except (OSError, IndexError):
        return None


def variable_of(pid: int, name: str) -> str | None:
    """Return one of the variables that a process started with. Raises OSError."""
    entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    return next((e.partition("=")[2] for e in entries if e.startswith(f"{name}=")), None)


def wrote_in(pid: int, directory: Path) -> bool:
    """Say whether a process's deleted standard output was in our directory. Raises OSError.

    Its path proves nothing in another mount namespace. So the process must see our directory
    there, or the nearest parent that is left, and through the mount that its output is on.
    """
    ours = next(path for path in (directory, *directory.parents) if path.exists())
    theirs = os.open(f"/proc/{pid}/root{ours}", os.O_PATH)
    try:
        same_mount = _mount_id("self", theirs) == _mount_id(pid, 1)
        return same_mount and os.path.samestat(os.fstat(theirs), ours.stat())
    finally:
        os.close(theirs)


def _mount_id(pid: int | str, fd: int) -> bytes:
    return Path(f"/proc/{pid}/fdinfo/{fd}").read_bytes().partition(b"\nmnt_id:")[2].split()[0]


@functools.cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def pid_universe() -> str:
    """Name this boot and PID namespace, outside of which an identity means nothing."""
    return f"{boot_id()} {os.readlink('/proc/self/ns/pid')}"


def own_command() -> list[str]:
    """Return the words that start this program, as it is installed now."""
    program = os.path.abspath(sys.argv[0])
    return [sys.executable, "-m", "mps_agent"] if program.endswith(".py") else [program]


def name_of(pid: int) -> str:
    """Return the kernel's short name of a process. Raises OSError."""
    name = Path(f"/proc/{pid}/comm").read_bytes().removesuffix(b"\n")
    return name.decode(errors="backslashreplace")


def command_line_of(process: Identity) -> str | None:
    """Return a process's command line, if it still runs and we may read that. This can block."""
    try:
        with open(f"/proc/{process.pid}/cmdline", "rb", buffering=0) as file:
            words = file.read(MAX_COMMAND_LINE).rstrip(b"\0").replace(b"\0", b" ")
        # Asked after reading, so the words are not those of a stranger that has got its pid.
        return words.decode(errors="backslashreplace") if identify(process.pid) == process else None
    except OSError:
        return None


def describe(pid: int) -> str:
    """Name a process as an operator would look for it."""
    try:
        return f"pid {pid} ({name_of(pid)}, uid {uid_of(pid)})"
    except OSError:
        return f"pid {pid}"


def is_mounted(directory: Path) -> bool:
    """Say whether it, or anything below it, is mounted in a namespace that we can see."""
    try:
        device = directory.stat().st_dev
    except OSError:
        return False
    number = f"{os.major(device)}:{os.minor(device)}"
    seen = set()
    # A mount's source is given from the top of its file system, which may be the parent itself.
    top = next(path for path in directory.resolve().parents if path.is_mount())
    wanted = "/" + str(directory.resolve().relative_to(top)).replace(" ", "\\040") + "/"
    for pid in pids():
        try:
            table = Path(f"/proc/{pid}/mountinfo").read_text(errors="replace")
        except OSError as error:
            if is_shortage(error):
                return True
            continue
        if table not in seen:
            seen.add(table)
            for _, _, found, source, *_ in (line.split(" ") for line in table.split("\n")[:-1]):
                if found == number and wanted in f"{source}/":
                    return True
    return False


def user_name(uid: int) -> str:
    """Look a user up. That can block, where users come from a directory service."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def is_user(name: str) -> bool:
    with contextlib.suppress(KeyError, ValueError):
        return bool(pwd.getpwnam(name))
    return False
