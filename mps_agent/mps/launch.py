"""Starts a control daemon, and recognises an earlier agent's daemon."""

import asyncio
import contextlib
import os
import resource
from pathlib import Path

import psutil
from msgspec import Struct

from mps_agent.linux import files
from mps_agent.linux.clock import RunnableTime
from mps_agent.linux.process import Process
from mps_agent.model.codes import Code
from mps_agent.model.errors import AgentError
from mps_agent.model.limits import MEMORY_VARIABLE, PIPE_VARIABLE, Limits
from mps_agent.model.paths import ContainerMounts, GroupPaths
from mps_agent.mps.control import DEADLINE, ControlPipe
from mps_agent.mps.programs import CONTROL, Programs
from mps_agent.mps.protocol import ControlError, NoDaemon
from mps_agent.service.deadlines import within
from mps_agent.service.programs import run_briefly
from mps_agent.service.tasks import all_tasks

MULTI_USER_FLAGS = ("-multiuser-server", "--multiuser-server", "--multiuser", "-M", "-m")
SERVER_OPEN_FILES = 16384  # as NVIDIA advises; systemd and containerd 2 give 1024
_flags: dict[tuple[Programs, int], "asyncio.Task[str | None]"] = {}


async def mode_flag(programs: Programs, multi_user: bool) -> str | None:
    """Return the flag that a new daemon gets for this setting. Multi-user mode needs root."""
    return await multi_user_flag(programs) if multi_user and os.geteuid() == 0 else None


async def multi_user_flag(programs: Programs) -> str | None:
    """Find how this binary spells multi-user mode, if it has one. It is asked until it answers."""
    key = programs, os.stat(programs.control[0]).st_ctime_ns  # a driver upgrade asks again
    task = _flags.get(key)
    if task is None or (task.done() and (task.cancelled() or task.exception())):
        task = _flags[key] = all_tasks.spawn(_try_flags(programs))
    return await asyncio.shield(task)


class Inconclusive(AgentError):
    """The program did not get as far as reading its flags, as when memory is short."""


async def _try_flags(programs: Programs) -> str | None:
    # `-v` prints no version. But on a directory that cannot exist, a daemon that knows the
    # flag fails exactly as it does without it, or asks for root. Any other prints something else.
    nowhere = "/dev/null/none"
    env = programs.environment(nowhere) | {"CUDA_MPS_LOG_DIRECTORY": nowhere}
    attempts = [[], ["--no-such-flag"], *([flag] for flag in MULTI_USER_FLAGS)]
    plain, unknown, *flagged = await asyncio.gather(
        *(_complaint([*programs.control, "-f", *flags], env) for flags in attempts)
    )
    if not plain or plain == unknown or None in (unknown, *flagged):
        raise Inconclusive(f"{CONTROL} does not get as far as reading its flags", "Run it by hand.")
    for flag, output in zip(MULTI_USER_FLAGS, flagged, strict=True):
        if output == plain or f"Only root user may enable {flag}" in str(output):
            return flag
    return None


async def _complaint(argv: list[str], env: dict[str, str]) -> str | None:
    """Return a program's output, or None if it was killed or could not be loaded.

    A shortage can hit only some of the attempts, and two such failures look alike too.
    """
    how, output = await run_briefly(argv, env, DEADLINE)
    has_run = how and how.startswith("exited") and how != "exited with status 127"
    return output if has_run else None


async def refuse_a_stranger(pipe: ControlPipe, paths: GroupPaths) -> None:
    """Raise if a daemon serves the directory, since clearing it would cut its clients off."""
    try:
        await pipe.ask()
    except NoDaemon:
        return
    except ControlError as error:
        if error.code is Code.OUT_OF_RESOURCES:
            raise
    its_own = paths.private if is_linked(paths) else paths.pipe
    raise AgentError.of(
        Code.FOREIGN_DAEMON,
        paths.pipe,
        cure=f"Run `echo quit | {PIPE_VARIABLE}={its_own} {CONTROL}`.",
    )


def clear_pipe(paths: GroupPaths) -> None:
    """Remove a daemon's files. That also frees `control_lock`, which any client can lock."""
    for path in paths.daemon_files():
        files.remove(path)


def make_plain_files(paths: GroupPaths) -> None:
    """Make the daemon's files first, or it would let every user write to them without bound."""
    for path in paths.daemon_plain_files():
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o644))


def spawn_daemon(
    programs: Programs,
    paths: GroupPaths,
    uuid: str,
    limits: Limits,
    flag: str | None,
    log: int,
    mounts: ContainerMounts | None,
) -> Process:
    """Start a daemon, for containers in the group's directory, as `rundir/gate.py` needs."""
    argv = [*programs.control, "-f", *filter(None, [flag])]
    if mounts:  # Python's posix_spawn cannot change directory
        argv = ["/usr/bin/env", "-C", str(paths.directory), *mounts.launcher, *argv]
    env = programs.environment(paths.private) | {
        "CUDA_VISIBLE_DEVICES": uuid,
        "CUDA_MPS_LOG_DIRECTORY": str(paths.logs),
    }
    # A client that beats our first command would otherwise start an unlimited server.
    env |= limits.variables()

    with contextlib.ExitStack() as cleanup:
        # Newer daemons leave at the end of input. A pipe open for both reading and writing has
        # no end, even after the agent has died.
        ends = os.pipe()
        for end in ends:
            cleanup.callback(os.close, end)
        stdin = os.open(f"/proc/self/fd/{ends[0]}", os.O_RDWR)
        cleanup.callback(os.close, stdin)
        daemon = Process.spawn(argv, env, stdin, log)
    if mounts:  # a server's core file would fill /run
        with contextlib.suppress(OSError):  # it has died
            _, hard = resource.prlimit(daemon.pid, resource.RLIMIT_CORE)
            resource.prlimit(daemon.pid, resource.RLIMIT_CORE, (0, hard))
    return daemon


def raise_open_files(daemon: int) -> None:
    """Raise a daemon's soft limit on open files, which its servers inherit."""
    with contextlib.suppress(OSError):  # it has died
        soft, hard = resource.prlimit(daemon, resource.RLIMIT_NOFILE)
        if soft < min(hard, SERVER_OPEN_FILES):
            resource.prlimit(daemon, resource.RLIMIT_NOFILE, (min(hard, SERVER_OPEN_FILES), hard))


async def await_socket(daemon: Process, paths: GroupPaths) -> None:
    """Return once the socket is there, the daemon is dead, or it has had five seconds."""
    runnable = RunnableTime(daemon.pid)
    waited = 0.0
    while waited < 5 and not files.socket_inode(paths.private_socket):
        pause = 0.001 if waited < 0.05 else 0.025  # it usually takes a few milliseconds
        if await within(pause, [daemon.ended]):
            return
        waited += pause if waited < 0.05 else runnable.count(pause)


def is_linked(paths: GroupPaths) -> bool:
    """Say whether the clients' socket is that of the daemon's own directory."""
    inode = files.socket_inode(paths.private_socket)
    return inode is not None and inode == files.socket_inode(paths.control_socket)


def link_socket(paths: GroupPaths) -> None:
    """Let clients reach the daemon. Without a socket to link, the next probe tells."""
    with contextlib.suppress(FileNotFoundError, FileExistsError):
        os.link(paths.private_socket, paths.control_socket, follow_symlinks=False)


class LaunchSettings(Struct, frozen=True):
    """How a running daemon was started, as far as can be read."""

    gpu_uuid: str | None = None
    multi_user: bool = False
    has_memory_limit: bool = False
    directory: Path | None = None


def launch_settings(pid: int) -> LaunchSettings:
    try:
        process = psutil.Process(pid)
        env = process.environ()
        return LaunchSettings(
            env.get("CUDA_VISIBLE_DEVICES"),
            any(word in MULTI_USER_FLAGS for word in process.cmdline()),
            MEMORY_VARIABLE in env,
            Path(env.get(PIPE_VARIABLE, "")),
        )
    except psutil.Error:
        return LaunchSettings()
