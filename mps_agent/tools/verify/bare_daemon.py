"""This module runs a daemon without an agent, which would repair things before they were seen."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator

import psutil

from mps_agent.linux.files import is_listening
from mps_agent.linux.procfs import Identity, identify
from mps_agent.model.errors import AgentError
from mps_agent.model.limits import Limits
from mps_agent.mps.framing import FIRST_NUMBER, FRAMINGS
from mps_agent.tools.verify.client import DEADLINE
from mps_agent.tools.verify.scratch import ScratchGroup, await_condition


class BareDaemon:
    """This sends commands to a daemon that only we talk to."""

    def __init__(self, scratch: ScratchGroup) -> None:
        self._scratch = scratch

    def control(self, command: str, uid: int | None = None) -> str:
        """Return the reply to a command that the daemon knows."""
        reply, went_on = self.attempt(command, uid)
        if not went_on:
            raise AgentError(f"the daemon stops answering at `{command}`")
        return reply

    def attempt(self, command: str, uid: int | None = None) -> tuple[str, bool]:
        """Return the reply to a command, and whether the daemon answered the next one too."""
        framing = FRAMINGS[0]
        text = framing.batch([command], FIRST_NUMBER)
        first, last = (framing.reply.format(FIRST_NUMBER + n) for n in (0, 1))
        output = ""

        def served() -> bool:
            nonlocal output
            output = subprocess.run(
                self._scratch.programs.control,
                input=text.encode(),
                env=self._scratch.env,
                capture_output=True,
                timeout=DEADLINE,
                user=uid,
            ).stdout.decode(errors="replace")
            return first in output

        try:
            await_condition(served, lambda: f"`{text.splitlines()[0]}` gives {output[:200]!r}")
        except subprocess.TimeoutExpired:
            raise AgentError(f"the front end hangs at `{command}`") from None
        reply, went_on, _ = output.partition(first)[2].partition(last)
        return reply.strip(), bool(went_on)


@contextlib.contextmanager
def bare_daemon(scratch: ScratchGroup, environment: Limits, *flags: str) -> Iterator[BareDaemon]:
    """Run a daemon with these limits in its environment, and end it with its servers."""
    paths = scratch.paths
    paths.pipe.mkdir(parents=True, exist_ok=True)
    with subprocess.Popen(
        [*scratch.programs.control, "-f", *flags],
        env=scratch.env | environment.variables() | {"CUDA_MPS_LOG_DIRECTORY": str(paths.logs)},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as daemon:
        try:
            await_condition(lambda: is_listening(paths.control_socket), lambda: "no daemon starts")
            yield BareDaemon(scratch)
        finally:
            servers = [child.pid for child in psutil.Process(daemon.pid).children()]
            processes = list(filter(None, map(identify, [daemon.pid, *servers])))
            os.killpg(daemon.pid, signal.SIGKILL)  # our unreaped child's group, so ours
            await_condition(
                lambda: not any(map(Identity.is_running, processes)), lambda: "a server is stuck"
            )
