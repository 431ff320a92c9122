"""Holds processes by pidfd, so that a signal cannot hit a stranger."""

import asyncio
import contextlib
import functools
import os
import signal
from collections.abc import Mapping, Sequence

from mps_agent.linux import syscalls
from mps_agent.linux.keeper import inherit_orphans
from mps_agent.linux.procfs import Identity, identify
from mps_agent.model.errors import AgentError, raise_if_shortage

_watched: dict[int, "Process"] = {}


class Process:
    """One process of ours. `ended` resolves, at once, to how it ended, in words."""

    def __init__(self, pid: int, pidfd: int) -> None:
        loop = asyncio.get_running_loop()
        self.pid = pid
        self.ended: asyncio.Future[str] = loop.create_future()
        self._pidfd = pidfd
        _watched[pid] = self
        loop.add_reader(pidfd, self._collect)

    @classmethod
    def spawn(
        cls, argv: Sequence[str], env: Mapping[str, str], stdin: int, output: int
    ) -> "Process":
        """Start a child in a session of its own, out of reach of the terminal's signals.

        It keeps our signal mask, which is empty except in the agent of `run -- COMMAND`.
        """
        spawn = functools.partial(
            os.posix_spawn,
            file_actions=[
                (os.POSIX_SPAWN_DUP2, stdin, 0),
                (os.POSIX_SPAWN_DUP2, output, 1),
                (os.POSIX_SPAWN_DUP2, output, 2),
            ],
            setsigdef=(signal.SIGINT, signal.SIGTERM),
        )
        try:
            pid = spawn(argv[0], list(argv), env, setsid=True)
        except NotImplementedError:  # as in conda's Python; `setsid` keeps the pid
            pid = spawn("/usr/bin/setsid", ["setsid", *argv], env)
        try:
            return cls(pid, syscalls.pidfd_open(pid))
        except OSError:
            os.kill(pid, signal.SIGKILL)  # our unreaped child, so the pid is still its own
            raise

    @classmethod
    def attach(cls, identity: Identity) -> "Process | None":
        """Take hold of a running process, if it still is the one that `identity` names."""
        try:
            pidfd = syscalls.pidfd_open(identity.pid)
        except OSError as error:
            raise_if_shortage(error)
            return None
        with contextlib.ExitStack() as unless_kept:
            unless_kept.callback(os.close, pidfd)
            if identify(identity.pid) != identity:  # checked after opening, so the pidfd is right
                return None
            if identity.pid in _watched:
                return _watched[identity.pid]
            unless_kept.pop_all()
        return cls(identity.pid, pidfd)

    def send(self, number: signal.Signals) -> None:
        if not self.ended.done():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                syscalls.pidfd_send_signal(self._pidfd, number)

    def _collect(self) -> None:
        try:
            result = os.waitid(syscalls.P_PIDFD, self._pidfd, os.WEXITED | os.WNOHANG)
        except OSError:  # adopted, so its parent gets the status
            result = None
        self.ended.get_loop().remove_reader(self._pidfd)
        os.close(self._pidfd)
        if _watched.get(self.pid) is self:
            del _watched[self.pid]
        if result is None:
            self.ended.set_result("ended")
        elif result.si_code == os.CLD_EXITED:
            self.ended.set_result(f"exited with status {result.si_status}")
        else:
            self.ended.set_result(f"was killed by {_signal_name(result.si_status)}")


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def reap_children() -> None:
    """Collect every dead child, also the orphans that we inherit as PID 1 or subreaper."""
    with contextlib.suppress(ChildProcessError):
        while child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if child.si_pid in _watched:
                _watched[child.si_pid]._collect()
            else:
                os.waitpid(child.si_pid, os.WNOHANG)


def become_reaper() -> None:
    """Inherit our daemons' orphans. Under hostPID they would go to a parent that may not reap."""
    try:
        os.close(syscalls.pidfd_open(os.getpid()))
    except OSError as error:
        raise AgentError(
            f"this kernel or seccomp profile refuses pidfd_open ({error.strerror})",
            "Use Linux 5.4 or later, with a profile that allows it.",
        ) from error
    inherit_orphans()
    asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, reap_children)
