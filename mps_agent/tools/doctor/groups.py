"""This module finds what is wrong with each group, by its files and its processes."""

import array
import contextlib
import fcntl
import os
import shutil
import stat
import termios
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
from msgspec import Struct
from msgspec.structs import replace

from mps_agent.linux.files import socket_inode
from mps_agent.linux.procfs import describe
from mps_agent.model.limits import PIPE_VARIABLE
from mps_agent.model.paths import PIPE_MOUNTS, GroupPaths
from mps_agent.model.reasons import Code
from mps_agent.model.status import GroupStatus
from mps_agent.mps.programs import CONTROL
from mps_agent.rundir.status import read_status
from mps_agent.tools.doctor.findings import Finding, check_status, error, warning

LOW_DISK_BYTES = 4 << 20


class ControlProcess(Struct, frozen=True):
    """This is a running `nvidia-cuda-mps-control`: a daemon or a front end."""

    pid: int
    pipe: str
    is_daemon: bool


def check(root: Path, groups: Sequence[GroupPaths]) -> Iterator[Finding]:
    # Two looks, so that what a probe does in passing is not reported.
    first = _control_processes()
    queued = {paths.name: _log_backlog(paths) for paths in groups}
    time.sleep(0.3 if first else 0)
    processes = [each for each in _control_processes() if each in first]
    statuses = [read_status(paths) for paths in groups]
    for paths, status in zip(groups, statuses, strict=True):
        here = [each for each in processes if Path(each.pipe) in paths.daemon_directories]
        jammed = 0 < queued[paths.name] <= _log_backlog(paths)
        for finding in (*check_status(status), *_pipe(paths, status, here, jammed)):
            yield replace(finding, group=paths.name)
    for process in processes:
        if process.is_daemon and Path(process.pipe).parents[1:2] != (root.absolute(),):
            message = f"daemon {process.pid} on {process.pipe} is not this root's, nor its limits"
            cure = (
                f"If it is not meant to run: echo quit | {PIPE_VARIABLE}={process.pipe} {CONTROL}"
            )
            yield warning("foreign-daemon", message, cure)
    if not groups:
        yield warning("no-groups", f"no agent has run in {root}", "Start one, or check --root.")
    elif shutil.disk_usage(root).free < LOW_DISK_BYTES:
        yield error("disk-full", f"{root} is full, so status and logs are lost", "Free some space.")


def _pipe(
    paths: GroupPaths, status: GroupStatus, processes: Sequence[ControlProcess], jammed: bool
) -> Iterator[Finding]:
    restart = f"Run `mps-agent restart {paths.name}`."
    with contextlib.suppress(FileNotFoundError):
        if (mode := stat.S_IMODE(paths.pipe.lstat().st_mode)) != 0o755:
            message = f"{paths.pipe} has mode {mode:o}, so clients could miss or replace the daemon"
            yield error("pipe-mode", message, f"Run `chmod 755 {paths.pipe}`.")
    if any(each.is_daemon for each in processes) and not socket_inode(paths.control_socket):
        yield error("socket-gone", "the daemon runs, but new clients cannot reach it", restart)
    if jammed:
        yield error("log-jammed", "stray text in the log FIFO will hang the daemon", restart)
    for process in processes:
        # While the daemon hangs, the front end that waits is the agent's own.
        if not process.is_daemon and status.reason_code != Code.DAEMON_NOT_ANSWERING:
            message = f"{describe(process.pid)} holds the control pipe, so limits go unchecked"
            yield error("pipe-held", message, "End it, and use `mps-agent ctl` instead.")


def _control_processes() -> list[ControlProcess]:
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, IndexError):
            if os.path.basename((argv := process.cmdline())[0]) == CONTROL:
                pipe = process.environ().get(PIPE_VARIABLE, PIPE_MOUNTS[1])
                found.append(ControlProcess(process.pid, pipe, not {"-d", "-f"}.isdisjoint(argv)))
    return found


def _log_backlog(paths: GroupPaths) -> int:
    """Count the bytes that wait in the daemon's FIFO, without reading any."""
    size = array.array("i", [0])
    flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW
    for directory in paths.daemon_directories:
        with contextlib.suppress(OSError), open(os.open(directory / "log", flags), "rb") as fifo:
            fcntl.ioctl(fifo, termios.FIONREAD, size)
    return size[0]
