"""This module speaks on the control pipe, through NVIDIA's front end.

The front end exits 0 whether a command worked, failed or never arrived, and its replies have
no delimiter. But the daemon echoes any unknown word, so a marker word around each command both
frames the reply and proves delivery.
"""

import asyncio
import contextlib
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from mps_agent.linux.shortage import is_shortage
from mps_agent.model.reasons import Code
from mps_agent.mps.programs import Programs, converse
from mps_agent.mps.protocol import ControlError, NoAnswer, NoDaemon, TurnedAway

DEADLINE = 2.0
PROBE_DEADLINE = 1.2  # two of these and the pauses before them make less than 5 s
MAX_COMMAND = 1024  # the front end splits longer lines into two commands at 4095 bytes
MARKER = "agent-mark-"
_PAUSES = (0.002, 0.005, 0.015, 0.05, None)


def is_sendable(command: str) -> bool:
    return command.isprintable() and len(command.encode()) <= MAX_COMMAND


def split_replies(output: str, markers: Sequence[str]) -> list[str] | None:
    """Return the text between consecutive markers, or None unless every marker came back."""
    parts = []
    for marker in markers:
        part, echo, output = output.partition(f'Unknown command "{marker}"')
        if not echo:
            return None
        parts.append(part.strip())
    return parts[1:]


class ControlPipe:
    """The daemon serves one front end at a time, so ours queue here."""

    def __init__(
        self, programs: Programs, pipe: Path, answerers: Callable[[], Collection[int]] = tuple
    ) -> None:
        self._answerers = answerers  # daemon and servers, whose wait for a CPU is no hang
        self._argv = programs.control
        self._env = programs.environment(pipe)
        self._turn = asyncio.Lock()

    async def ask(self, *commands: str, deadline: float = DEADLINE) -> list[str]:
        """Send the commands in one batch, and return one reply for each."""
        if not all(map(is_sendable, commands)):
            raise ValueError("a control command must be one short, printable line")
        # Random, because replies can quote a client's command name.
        prefix = f"{MARKER}{os.urandom(3).hex()}-"
        markers = [f"{prefix}{n}" for n in range(len(commands) + 1)]
        lines = [line for pair in zip(markers, commands, strict=False) for line in pair]
        text = "\n".join([*lines, markers[-1], ""])
        async with self._turn:
            for pause in _PAUSES:
                output = await self._run(text, deadline, self._answerers())
                if (replies := split_replies(output, markers)) is not None:
                    return replies
                if pause is None or prefix in output:  # never repeat what may have arrived
                    break
                await asyncio.sleep(pause)
        if "Cannot find MPS control daemon" in output:
            raise NoDaemon("the daemon does not listen on its socket", Code.DAEMON_NOT_LISTENING)
        if output.strip() and not output.startswith(("Cannot send", "Unknown command")):
            raise TurnedAway(f"the front end fails: {output.strip()[:200]}", Code.FRONT_END_FAILED)
        raise TurnedAway(
            "another nvidia-cuda-mps-control holds the control pipe; close that front end",
            Code.CONTROL_PIPE_HELD,
        )

    async def quit(self, deadline: float) -> None:
        """Ask the daemon to end its servers and itself. The caller checks that it did."""
        with contextlib.suppress(ControlError):
            await self._run("quit\n", deadline, None)

    async def _run(self, text: str, deadline: float, waits_for: Collection[int] | None) -> str:
        try:
            output = await converse(self._argv, self._env, text, deadline, waits_for)
        except OSError as error:
            message = f"cannot run {self._argv[0]}: {error.strerror}"
            code = Code.OUT_OF_RESOURCES if is_shortage(error) else Code.FRONT_END_FAILED
            raise TurnedAway(message, code) from error
        if output is None:
            raise NoAnswer("the daemon does not answer", Code.DAEMON_NOT_ANSWERING)
        return output
