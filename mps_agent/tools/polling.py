"""Lets a command wait for what only another process's files can tell it."""

from collections.abc import Callable
from typing import TypeVar

from mps_agent.model.errors import AgentError

T = TypeVar("T")


class NotYet(AgentError):
    """An attempt has failed, but a later one may succeed."""


def poll(attempt: Callable[[], T], seconds: float, pause: float = 0.02) -> T:
    """Repeat an attempt while it raises `NotYet`. When the time is up, raise the last of those."""
    try:
        return attempt()
    except NotYet:
        if not seconds:
            raise
    import tenacity  # only now, since it would add 10 ms to the start of every client

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(NotYet),
        stop=tenacity.stop_after_delay(seconds),
        wait=tenacity.wait_fixed(pause),
        reraise=True,
    )(attempt)
