"""Replaces the running agent with the installed one, which adopts its daemons.

The process stays the same, so systemd sees no restart, and the daemons keep their parent.
"""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Collection
from typing import NoReturn

from mps_agent.linux import keeper
from mps_agent.linux.procfs import own_command
from mps_agent.model.errors import AgentError
from mps_agent.service.deadlines import no_call_is_under_way
from mps_agent.service.logs import flush_log, log
from mps_agent.service.programs import run_briefly
from mps_agent.supervisor.group import Group

CALL_DEADLINE = 5.0
CHECK_DEADLINE = 120.0  # the driver can take seconds for each GPU


async def hand_over(groups: Collection[Group]) -> NoReturn:
    """Become the installed agent, or raise AgentError and stay as we are."""
    await _refuse_while_a_call_is_stuck()  # the check would get stuck on the same GPU
    await _check_successor()
    await asyncio.gather(*(group.read_xids() for group in groups))  # or they would be lost
    await _refuse_while_a_call_is_stuck()
    _become_successor()


async def _refuse_while_a_call_is_stuck() -> None:
    """`exec` waits for every thread. For one that is stuck in the kernel, it waits for ever."""
    if not await no_call_is_under_way(CALL_DEADLINE):
        raise AgentError(
            f"a call to the driver has not returned for {CALL_DEADLINE:g} s, and no GPU would be "
            "supervised until it does",
            "Look for Xid errors in `dmesg`, and hand over once that GPU answers.",
        )


async def _check_successor() -> None:
    """Refuse unless the installed program starts, and accepts our settings."""
    try:
        how, output = await run_briefly(
            [*own_command(), *sys.argv[1:], "--check"], os.environ, CHECK_DEADLINE
        )
    except OSError as error:
        raise AgentError(f"cannot run {own_command()[0]}: {error.strerror}.") from None
    if how != "exited with status 0":
        last_line = output.strip().rpartition("\n")[2]
        raise AgentError(f"the new agent's check {how or 'does not end'}: {last_line}")


def _become_successor() -> NoReturn:
    """Run the installed program in this process. Raises AgentError."""
    argv = [*own_command(), *sys.argv[1:]]
    log.info("handing over to %s", argv[0])
    flush_log()
    signal.pthread_sigmask(signal.SIG_BLOCK, keeper.SIGNALS)  # they wait for the successor
    try:
        for fd in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):  # NVML's own would keep a GPU from being reset
                if fd > 2:
                    os.set_inheritable(fd, False)
        os.execve(argv[0], argv, os.environ | {keeper.LAST_END: "handed over"})
    except OSError as error:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, keeper.SIGNALS)
        raise AgentError(f"cannot run {argv[0]}: {error.strerror}.") from None
