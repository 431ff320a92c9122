"""Runs a short-lived program, and kills it at a deadline."""

import os
import signal
from collections.abc import Collection, Mapping, Sequence

from mps_agent.linux import syscalls
from mps_agent.linux.process import Process
from mps_agent.service.deadlines import within

_MAX_OUTPUT = 1 << 20


async def run_briefly(
    argv: Sequence[str],
    env: Mapping[str, str],
    deadline: float,
    text: str = "",
    output_name: str = "output",
    waits_for: Collection[int] | None = None,
) -> tuple[str | None, str]:
    """Give a program its input, and return how it ended and its output. None is too late.

    With `waits_for`, the deadline counts only time in which it and those processes could run.
    Memory files stand in for pipes: neither side can block on the other, or on a full disk.
    """
    with open(syscalls.memfd_create("in"), "w+b", 0) as stdin:
        stdin.write(text.encode())
        stdin.seek(0)
        with open(syscalls.memfd_create(output_name), "w+b", 0) as output:
            process = Process.spawn(argv, env, stdin.fileno(), output.fileno())
            pids = () if waits_for is None else (process.pid, *waits_for)
            try:
                in_time = await within(deadline, [process.ended], pids)
            finally:
                if not process.ended.done():
                    process.send(signal.SIGKILL)
                    await within(0.1, [process.ended])
            said = os.pread(output.fileno(), min(output.tell(), _MAX_OUTPUT), 0)
            return process.ended.result() if in_time else None, said.decode(errors="replace")
