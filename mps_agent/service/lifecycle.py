"""Gives each long-running command its log, signals, reaper and event loop."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Awaitable, Callable, Collection, Coroutine

from mps_agent.linux import keeper
from mps_agent.linux.process import become_reaper, reap_children
from mps_agent.service import startup
from mps_agent.service.deadlines import Changes
from mps_agent.service.logs import flush_log, set_log_format, start_logging
from mps_agent.service.tasks import all_tasks


class Signals:
    """Counts a service's signals. Those in `blocked` never arrive, nor at its children."""

    def __init__(self, blocked: Collection[int] = ()) -> None:
        self.stops = self.hangups = self.hand_overs = 0
        self._is_successor = keeper.LAST_END in os.environ
        self.changes = Changes()
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self.stop)
        loop.add_signal_handler(signal.SIGINT, self.stop)
        loop.add_signal_handler(signal.SIGHUP, self._hang_up)
        loop.add_signal_handler(signal.SIGUSR2, self._hand_over)
        # SIGUSR1 gets no handler: `systemctl restart` uses it to end the agent and nothing else.
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def stop(self) -> None:
        self.stops += 1
        self.changes.announce()

    def _hang_up(self) -> None:
        self.hangups += 1
        self.changes.announce()

    def _hand_over(self) -> None:
        self.hand_overs += 1
        self.changes.announce()

    def is_urgent(self) -> bool:
        """Say whether a second stop signal has come, which ends any wait for clients."""
        return self.stops > 1

    async def until_stopped(self) -> None:
        await self.changes.until(lambda: self.stops)

    async def race(self, work: Coroutine[object, object, object]) -> None:
        """Start up, but give up at a stop signal.

        An agent that follows another needs a second signal, since it has daemons to end in order.
        """
        task = all_tasks.spawn(work)
        stop = all_tasks.spawn(self.changes.until(lambda: self.stops > self._is_successor))
        await asyncio.wait({task, stop}, return_when=asyncio.FIRST_COMPLETED)
        stop.cancel()
        if task.done():
            task.result()
        else:
            task.cancel()
            await asyncio.wait({task})


async def _show_life(pipe: int) -> None:
    with contextlib.suppress(BlockingIOError):  # the keeper has been paused for hours
        os.write(pipe, b"\0")


def serve(
    main: Callable[[Signals], Awaitable[None]], log_format: str, blocked: Collection[int] = ()
) -> None:
    """Run a long-running command's main function."""

    async def framed() -> None:
        become_reaper()
        asyncio.get_running_loop().call_later(startup.SETTLED_AFTER, startup.collect_as_usual)
        if (pipe := keeper.heartbeat) is not None:
            all_tasks.every(
                "showing life to the keeper", keeper.BEAT_INTERVAL, lambda: _show_life(pipe)
            )
        try:
            await main(Signals(blocked))
        finally:
            # A late signal must not turn an orderly exit into death by that signal.
            signal.pthread_sigmask(signal.SIG_BLOCK, keeper.SIGNALS)
            all_tasks.cancel()
            reap_children()

    os.umask(0o022)  # under 0 the daemon turns every non-root front end away
    start_logging()
    set_log_format(log_format)
    try:
        asyncio.run(framed())
    finally:
        flush_log()
