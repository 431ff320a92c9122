"""The keeper is a container's first process, and the agent is its child.

A container ends with its first process, and takes the MPS servers and their clients' GPU work
with it. So the keeper only starts the agent, collects orphans and passes on signals. It imports
almost nothing, parses nothing and writes no log: the next agent reports why the last one ended.

In a pod that is being replaced, the keeper stays without an agent for as long as it has daemons or
servers. If the next pod's agent goes away meanwhile, it starts its own again.
"""

import contextlib
import ctypes
import fcntl
import os
import select
import signal
import sys

from mps_agent.linux.clock import RunnableTime, clock

SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR2}  # all that a service takes
LAST_END = "MPS_AGENT_LAST_END"  # a variable that tells an agent how the one before it ended
BEAT_INTERVAL = 1.0
HUNG_AFTER = 10.0
MAX_PAUSE = 5.0
HANDED_OVER = 75  # the exit status of an agent that has left its daemons to the next pod's
STAND_IN_AFTER = 5.0  # without any agent on the node; another pod's keeper is usually quicker
# An agent takes 30 to 70 MiB. It is ended at half of its container's limit, but within these.
AGENT_MIB = range(128, 512)
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36

heartbeat: int | None = None  # in a kept agent, the pipe on which it shows that it lives
_lock_pipe: int | None = None  # and the one on which it names the lock of `stay_for_daemons`


def stay_for_daemons(serving_lock: str) -> None:
    """Have the keeper outlast a SIGTERM. Whichever agent serves the node holds this lock."""
    if _lock_pipe is not None:
        os.write(_lock_pipe, os.fsencode(serving_lock) + b"\0")


def how_the_last_agent_ended() -> str:
    """Say what became of the agent before this one, which left its groups unfinished."""
    if heartbeat is None:
        return os.environ.get(LAST_END, "ended without stopping the group")
    # A keeper tells of every agent that it has outlived.
    lost = "was lost with its whole container, and so was every daemon and server in it"
    return os.environ.get(LAST_END, lost)


def inherit_orphans() -> None:
    """Become the parent of our descendants' orphans, as PID 1 is."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


class Keeper:
    """The keeper replaces an agent that dies, hangs or leaks. Block `SIGNALS` to make it."""

    def __init__(self) -> None:
        # Heartbeats and signals share one pipe. A signal's byte is its number.
        self._inbox, self._outbox = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._agent: int | None = None
        self._clock = RunnableTime()
        self._silence = 0.0
        self._started_at = 0.0
        self._next_start = 0.0
        self._pause = 0.0
        self._stopping = False
        self._lock_inbox, self._lock_outbox = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._serving_lock = b""
        self._budget_mib = memory_budget_mib()
        self._used_mib = 0

    def run(self) -> None:
        """Keep an agent running. This returns only in a new agent; the keeper itself exits."""
        inherit_orphans()
        for number in (*SIGNALS, signal.SIGCHLD):
            signal.signal(number, lambda *_: None)
        signal.set_wakeup_fd(self._outbox, warn_on_full_buffer=False)
        while True:
            with contextlib.suppress(OSError, MemoryError):  # a shortage passes
                if self._agent is None and self._stands_by and _is_held(self._serving_lock):
                    self._next_start = clock() + STAND_IN_AFTER
                if self._agent is None and clock() >= self._next_start and self._fork():
                    break
            with contextlib.suppress(OSError, MemoryError):
                self._listen()
                self._collect()
                self._end_a_leak()
        self._become_agent()

    @property
    def _stands_by(self) -> bool:
        return self._stopping and bool(self._serving_lock)

    def _fork(self) -> bool:
        """Start an agent, and return True in that agent."""
        self._keeper = os.getpid()
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # until the agent has its own handlers
        try:
            self._agent = os.fork()
        finally:
            if self._agent != 0:
                signal.pthread_sigmask(signal.SIG_SETMASK, ())
        if self._agent:
            self._clock = RunnableTime(self._agent)
            self._silence = 0.0
            self._used_mib = 0
            self._started_at = clock()
            if self._stopping:
                self._send(signal.SIGTERM)
        return not self._agent

    def _become_agent(self) -> None:
        global heartbeat, _lock_pipe
        heartbeat, _lock_pipe = self._outbox, self._lock_outbox
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.close(self._inbox)
        os.setpgid(0, 0)  # or Ctrl-C would reach it twice, which ends a drain
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)
        if os.getppid() != self._keeper:
            sys.exit(1)

    def _listen(self) -> None:
        """Wait for a heartbeat or a signal, and end an agent that has been silent too long."""
        began = clock()
        wait = (
            BEAT_INTERVAL
            if self._agent
            else min(BEAT_INTERVAL, max(0.05, self._next_start - began))
        )
        if self._agent and self._used_mib > 0.75 * self._budget_mib:
            wait = 0.05
        if not select.select([self._inbox], [], [], wait)[0]:
            if self._agent:  # no more than `wait`, since the keeper may have been paused too
                self._silence += self._clock.count(wait)
            if self._silence >= HUNG_AFTER:
                self._send(signal.SIGKILL)
            return
        for number in os.read(self._inbox, 256):
            if number == 0 and self._silence < HUNG_AFTER:
                self._clock = RunnableTime(self._agent or 0)
                self._silence = 0.0
            elif number in SIGNALS:
                self._send(number)
            if number in (signal.SIGTERM, signal.SIGINT):
                self._stopping = True
                self._next_start = 0.0
                self._send(signal.SIGCONT)  # a stopped agent must still reap in time

    def _end_a_leak(self) -> None:
        """End an agent that has grown too large, before the kernel ends the whole container.

        A resource limit would act sooner, but daemons and servers would inherit it.
        """
        if self._agent and self._used_mib <= self._budget_mib:
            with open(f"/proc/{self._agent}/statm", "rb", buffering=0) as file:
                _, resident, of_files, *_ = map(int, file.read().split())
            self._used_mib = (resident - of_files) * os.sysconf("SC_PAGE_SIZE") >> 20
            if self._used_mib > self._budget_mib:
                self._send(signal.SIGKILL)

    def _send(self, number: int) -> None:
        if self._agent:  # our own child, and not collected yet, so the pid is still its own
            os.kill(self._agent, number)

    def _collect(self) -> None:
        """Collect every dead child. If the agent is one, exit as it did or plan the next."""
        status = None
        has_children = True
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] == self._agent:
                    status = os.waitstatus_to_exitcode(child[1])
                    self._agent = None
        except ChildProcessError:
            has_children = False
        if status is None:
            if self._agent is None and self._stands_by and not has_children:
                os._exit(0)
            return
        with contextlib.suppress(BlockingIOError):
            self._serving_lock = os.read(self._lock_inbox, 1 << 16).partition(b"\0")[0]
        stays = self._stands_by and has_children and status != 0
        if not stays and must_exit(status, self._stopping, has_children):
            os._exit(0 if status == HANDED_OVER else status if status >= 0 else 128 - status)
        os.environ[LAST_END] = self._describe(status)
        now = clock()
        if status == HANDED_OVER:
            self._next_start = now + STAND_IN_AFTER
            return
        if now - self._started_at > MAX_PAUSE:
            self._pause = 0.0
        self._next_start = now + self._pause
        self._pause = min(MAX_PAUSE, 2 * self._pause or 0.1)

    def _describe(self, status: int) -> str:
        if status == HANDED_OVER:
            return "had taken over from this pod, and has gone"
        if self._silence >= HUNG_AFTER:
            return f"showed no life for {HUNG_AFTER:.0f} s, and was killed"
        if self._used_mib > self._budget_mib:
            return f"grew to {self._used_mib} MiB, and was killed to keep its container alive"
        return f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"


def memory_budget_mib() -> int:
    """Return the memory that the agent may take, by its container's limit in cgroup v2 or v1."""
    half = AGENT_MIB.stop
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError), open(f"/sys/fs/cgroup/{name}") as file:
            half = int(file.read()) >> 21
    return max(AGENT_MIB.start, min(half, AGENT_MIB.stop))


def _is_held(lock: bytes) -> bool:
    try:
        with open(lock, "rb", buffering=0) as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except (BlockingIOError, PermissionError):
        return True
    return False


def must_exit(status: int, stopping: bool, has_children: bool) -> bool:
    """Say whether the keeper ends with its agent, whose `status` is negative for a signal.

    An agent's own error is passed on, so that the kubelet shows it, unless that would end a daemon
    or a server.
    """
    if status < 0:
        return stopping and not has_children
    return status == 0 or stopping or not has_children
