"""Owns all background work, as one tree, so that none of it can end unnoticed."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from mps_agent.linux.clock import clock
from mps_agent.model.errors import AgentError
from mps_agent.service.logs import FailureLog, Log, log

T = TypeVar("T")
FIRST_PAUSE = 0.1
MAX_PAUSE = 5.0


class Tasks:
    """One branch of the tree. A thread is owned by the task that waits for it."""

    def __init__(self, to: Log, parent: "Tasks | None") -> None:
        self._log = to
        self._tasks: dict[asyncio.Task[Any], None] = {}  # its own and its branches', oldest first
        self._lineage: list[Tasks] = [self, *(parent._lineage if parent else ())]

    def branch(self, to: Log | None = None) -> "Tasks":
        """Return a branch that can be cancelled by itself, and is cancelled with this one."""
        return Tasks(to or self._log, self)

    def spawn(self, work: Coroutine[object, object, T]) -> "asyncio.Task[T]":
        """Run work whose outcome is the caller's to look at."""

        def forget(task: "asyncio.Task[T]") -> None:
            for owner in self._lineage:
                owner._tasks.pop(task, None)

        task = asyncio.create_task(work)  # noqa: TID251
        task.add_done_callback(forget)
        for owner in self._lineage:
            owner._tasks[task] = None
        return task

    def every(
        self, what: str, interval: float, step: Callable[[], Awaitable[object]], delay: float = 0
    ) -> None:
        """Take a step after the delay, and then at intervals. A lasting failure is logged once."""

        async def repeat() -> None:
            failure_log = FailureLog(self._log, what)
            await asyncio.sleep(delay)
            while True:
                try:
                    await step()
                    failure_log.worked()
                except (AgentError, OSError) as error:
                    failure_log.failed(error)
                await asyncio.sleep(interval)

        self.keep(what, repeat)

    def keep(
        self,
        what: str,
        work: Callable[[], Awaitable[object]],
        on_failure: Callable[[], object] = lambda: None,
    ) -> None:
        """Run `work` until it returns, and start it again with back-off whenever it raises.

        `on_failure` must mark whatever the work kept current as unknown.
        """

        async def restart_until_done() -> None:
            pause = FIRST_PAUSE
            failure_log = FailureLog(self._log, what)
            while True:
                began = clock()
                try:
                    await work()
                    return
                except Exception as error:
                    if clock() - began > MAX_PAUSE:  # it had been working
                        pause = FIRST_PAUSE
                        failure_log = FailureLog(self._log, what)
                    failure_log.crashed(error)
                with contextlib.suppress(Exception):  # it may fail for the same cause
                    on_failure()
                await asyncio.sleep(pause)
                pause = min(2 * pause, MAX_PAUSE)

        self.once(what, restart_until_done())

    def once(self, what: str, work: Coroutine[object, object, None]) -> "asyncio.Task[None]":
        """Run work that must not be repeated, and log its failure."""

        def done(task: "asyncio.Task[None]") -> None:
            if not task.cancelled() and (error := task.exception()):
                FailureLog(self._log, what).crashed(error)

        task = self.spawn(work)
        task.add_done_callback(done)
        return task

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()


all_tasks = Tasks(log, None)  # the root of the tree
