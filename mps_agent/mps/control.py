"""Speaks on the control pipe through NVIDIA's front end, and finds its holders."""

import asyncio
import contextlib
import os
import random
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from mps_agent.linux import procfs
from mps_agent.linux.cgroups import placement_of
from mps_agent.model.codes import Code
from mps_agent.model.errors import AgentError, is_shortage
from mps_agent.model.limits import PIPE_VARIABLE
from mps_agent.model.paths import PIPE_MOUNTS
from mps_agent.mps import protocol
from mps_agent.mps.programs import Programs, reply_name
from mps_agent.mps.protocol import ControlError, FrontEnd, NoAnswer, NoDaemon, TurnedAway
from mps_agent.service.programs import run_briefly

DEADLINE = 2.0
PROBE_DEADLINE = 1.2  # two of these and the pauses before them make less than 5 s
MAX_COMMAND = 1024  # the front end splits longer lines into two commands at 4095 bytes
_PAUSES = (0.002, 0.005, 0.015, 0.05, None)


def is_sendable(command: str) -> bool:
    return command.isprintable() and len(command.encode()) <= MAX_COMMAND


class ControlPipe:
    """The daemon serves one front end at a time, so ours queue here."""

    def __init__(
        self,
        find_programs: Callable[[], Programs],
        pipe: Path,
        answerers: Callable[[], Collection[int]] = lambda: (),
    ) -> None:
        self._answerers = answerers  # daemon and servers, whose wait for a CPU is no hang
        self._find_programs = find_programs  # an adopted daemon can outlive its programs
        self._pipe = pipe
        self._front_end: tuple[Sequence[str], dict[str, str]] | None = None
        self._turn = asyncio.Lock()
        self._framings = list(protocol.FRAMINGS)  # tried in turn, until one has worked

    async def ask(self, *commands: str, deadline: float = DEADLINE) -> list[str]:
        """Send the commands in one batch, and return one reply for each."""
        if not all(map(is_sendable, commands)):
            raise ValueError("a control command must be one short, printable line")
        # Random, because replies can quote a client's command name.
        first = protocol.FIRST_NUMBER + random.randrange(protocol.NUMBERS)
        async with self._turn:
            for pause in _PAUSES:
                tried = self._framings[0]
                output = await self._run(tried.batch(commands, first), deadline, self._answerers())
                if (replies := tried.replies(output, len(commands), first)) is not None:
                    self._framings = [tried]
                    return replies
                # Until a framing has worked, only probes are sent, and they can be repeated.
                self._framings.append(self._framings.pop(0))
                if len(self._framings) == 1 and str(first) in output:
                    raise TurnedAway(
                        "the daemon stopped answering half-way, as it may at an unknown command",
                        code=Code.FRONT_END_FAILED,
                    )
                if pause is not None:
                    await asyncio.sleep(pause)
        if "Cannot find MPS control daemon" in output:
            raise NoDaemon.of(Code.DAEMON_NOT_LISTENING)
        if output.strip() and not output.startswith(("Cannot send", "Unknown command", "Server ")):
            raise TurnedAway(
                f"the front end fails: {output.strip()[:200]}", code=Code.FRONT_END_FAILED
            )
        raise TurnedAway.of(Code.CONTROL_PIPE_HELD, "")

    async def quit(self, deadline: float) -> None:
        """Ask the daemon to end its servers and itself. The caller checks that it did."""
        with contextlib.suppress(ControlError):
            await self._run("quit\n", deadline, None)

    async def _run(self, text: str, deadline: float, waits_for: Collection[int] | None) -> str:
        if self._front_end is None:
            try:
                programs = self._find_programs()
            except AgentError as error:
                raise TurnedAway(error.cause, error.cure, error.code) from None
            self._front_end = programs.control, programs.environment(self._pipe)
        argv, env = self._front_end
        try:
            name = reply_name(self._pipe)
            how, output = await run_briefly(argv, env, deadline, text, name, waits_for)
        except OSError as error:
            message = f"cannot run {argv[0]}: {error.strerror}"
            code = Code.OUT_OF_RESOURCES if is_shortage(error) else Code.FRONT_END_FAILED
            raise TurnedAway.of(code, message) from error
        if how is None:
            raise NoAnswer.of(Code.DAEMON_NOT_ANSWERING)
        return output


def find_front_ends(programs: Programs, pipe: Path) -> list[FrontEnd]:
    """List the front ends that are, or as far as we may look could be, on this pipe.

    This can block, so call it in a thread.
    """
    name, last_word = (os.path.basename(programs.control[at]) for at in (0, -1))
    found = []
    for pid in procfs.pids():
        with contextlib.suppress(OSError):
            if Path(f"/proc/{pid}/comm").read_bytes()[:-1] != os.fsencode(name)[:15]:
                continue
            words = Path(f"/proc/{pid}/cmdline").read_bytes().rstrip(b"\0").split(b"\0")
            if os.path.basename(words[-1]) != os.fsencode(last_word):
                continue  # a daemon or a server
            on_our_pipe = _is_on(pid, pipe)
            if on_our_pipe is not False:
                placement = placement_of(pid)
                pod_uid = placement.pod_uid if placement else None
                found.append(FrontEnd(procfs.describe(pid), pod_uid, bool(on_our_pipe)))
    return found


def _is_on(pid: int, pipe: Path) -> bool | None:
    """Return None for another user's process, which only CAP_SYS_PTRACE lets us read."""
    try:
        theirs = procfs.variable_of(pid, PIPE_VARIABLE) or PIPE_MOUNTS[1]
        return os.path.samefile(f"/proc/{pid}/root/{theirs}/control", pipe / "control")
    except PermissionError:
        return None
