"""The frame around every long-running command: log, signals, child reaping, event loop."""

import asyncio
import os
import signal
from collections.abc import Awaitable, Callable, Coroutine

from mps_agent.linux.logs import flush_log, log, set_log_format, start_logging
from mps_agent.linux.process import become_reaper, reap_children
from mps_agent.linux.waiting import Changes


class Signals:
    """The signals received so far."""

    def __init__(self) -> None:
        self.stops = self.hangups = 0
        self.changes = Changes()
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._stop)
        loop.add_signal_handler(signal.SIGINT, self._stop)
        loop.add_signal_handler(signal.SIGHUP, self._hang_up)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def _stop(self) -> None:
        self.stops += 1
        self.changes.announce()

    def _hang_up(self) -> None:
        self.hangups += 1
        self.changes.announce()

    async def race(self, work: Awaitable[object], stops: int = 1) -> None:
        """Do the work, but abandon it at the given number of stop signals."""
        task = asyncio.ensure_future(work)
        stop = asyncio.ensure_future(self.changes.until(lambda: self.stops >= stops))
        await asyncio.wait({task, stop}, return_when=asyncio.FIRST_COMPLETED)
        stop.cancel()
        if task.done():
            task.result()
        else:
            task.cancel()
            await asyncio.wait({task})


class Background:
    """Tasks that run beside supervision. One that fails is logged, and ends nothing else."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    def run(self, work: Coroutine[object, object, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._done)

    def _done(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            log.error("internal error", exc_info=task.exception())


def serve(main: Callable[[Signals], Awaitable[None]], log_format: str | None = None) -> None:
    async def framed() -> None:
        become_reaper()
        try:
            await main(Signals())
        finally:
            # A late signal must not turn an orderly exit into death by that signal.
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT, signal.SIGHUP})
            reap_children()

    os.umask(0o022)  # under 0 the daemon turns every non-root front end away
    start_logging()
    set_log_format(log_format)
    try:
        asyncio.run(framed())
    finally:
        flush_log()
