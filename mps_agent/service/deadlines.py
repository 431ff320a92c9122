"""Waits for threads, programs and conditions without blocking the event loop."""

import _thread
import asyncio
import contextlib
import errno
import math
import weakref
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from mps_agent.linux.clock import RunnableTime

T = TypeVar("T")
_SLICE = 0.25


async def within(
    seconds: float, futures: Collection["asyncio.Future[Any]"], pids: Collection[int] = ()
) -> bool:
    """Wait for all the futures, and say whether they made it. Nothing is cancelled.

    The time is counted in slices, so a pause of the agent itself (SIGSTOP, a frozen or
    throttled cgroup) costs one slice and is not blamed on whatever it was waiting for. Nor does
    time count in which one of `pids` waits for a CPU.
    """
    step = seconds / max(1, math.ceil(seconds / _SLICE))
    runnable = RunnableTime(*pids)
    while not all(future.done() for future in futures):
        if (await asyncio.wait(futures, timeout=step))[1]:
            seconds -= runnable.count(step)
            if seconds < 1e-9:
                break
    return all(future.done() for future in futures)


class _Token:
    """Only a thread holds its token, so the token is freed when the thread ends."""


_calls: set[object] = set()  # one for each thread that is in a blocking call


def start_thread(work: Callable[[], None]) -> Callable[[], bool]:
    """Start a thread that cannot block exit, if one is to be had. The result says if it lives.

    `threading.Thread.start` would wait for ever for a thread that runs out of memory as it starts.
    Such a thread cannot even report its end, so the caller has to look.
    """
    token = _Token()
    held = weakref.ref(token)
    with contextlib.suppress(RuntimeError):
        _thread.start_new_thread(lambda _: work(), (token,))
    return lambda: held() is not None


def in_thread(
    function: Callable[..., T], *args: Any, holds_up_exec: bool = True
) -> "asyncio.Future[T]":
    """Run a call that may never return. Without a thread to be had, it fails with OSError."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()
    timer: asyncio.TimerHandle
    # The caller may have given up, and then nobody else retrieves the error.
    future.add_done_callback(lambda done: done.cancelled() or done.exception())

    def settle(setter: Callable[[Any], None], value: object) -> None:
        timer.cancel()
        _calls.discard(future)
        if not future.done():
            setter(value)

    def work() -> None:
        outcome: tuple[Callable[[Any], None], object]
        try:
            outcome = future.set_result, function(*args)
        except Exception as error:
            outcome = future.set_exception, error
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(settle, *outcome)

    def look(pause: float) -> None:
        nonlocal timer
        if not is_alive():  # queued behind the thread's own outcome, if it had one
            no_thread = OSError(errno.EAGAIN, "cannot start a thread")
            loop.call_soon(settle, future.set_exception, no_thread)
        else:
            timer = loop.call_later(pause, look, min(2 * pause, 10))

    is_alive = start_thread(work)
    if holds_up_exec:
        _calls.add(future)
    timer = loop.call_later(0.1, look, 0.5)
    return future


async def poll(condition: Callable[[], object], seconds: float, pause: float) -> bool:
    """Test a condition for about this long, and return True at the instant that it holds."""
    for _ in range(int(seconds / pause)):
        if condition():
            return True
        await asyncio.sleep(pause)
    return False


async def no_call_is_under_way(seconds: float) -> bool:
    """Wait for an instant at which no thread is in a blocking call, and say whether it came."""
    return await poll(lambda: not _calls, seconds, 0.01)


class SingleFlight:
    """Runs blocking calls one at a time, so that a hung driver costs one thread."""

    def __init__(self) -> None:
        self._call: asyncio.Future[Any] | None = None

    async def run(self, deadline: float, function: Callable[..., T], *args: Any) -> T:
        """Make the call. Raises TimeoutError when it, or the one before it, takes too long."""
        while self._call and not self._call.done():
            if not await within(deadline, [self._call]):
                raise TimeoutError
        call = in_thread(function, *args)
        self._call = call
        if not await within(deadline, [call]):
            raise TimeoutError
        return call.result()


class Changes:
    """Lets any number of tasks sleep until some state is as they want it."""

    def __init__(self) -> None:
        self._next = asyncio.Event()

    def announce(self) -> None:
        self._next.set()
        self._next = asyncio.Event()

    async def next(self, timeout: float | None = None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._next.wait()

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    await self._next.wait()
        return bool(condition())
