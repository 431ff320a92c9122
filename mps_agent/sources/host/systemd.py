"""Tells a `Type=notify` unit that the agent is ready and alive."""

import asyncio
import contextlib
import os
import socket
from collections import Counter
from collections.abc import Callable, Sequence

from msgspec import Struct

from mps_agent.model.status import GroupStatus, State
from mps_agent.model.text import count, plain


class News(Struct, frozen=True):
    """What the agent has to tell systemd."""

    groups: Sequence[GroupStatus]
    has_started: bool
    reload_failed: bool


def notify(*fields: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, kind) as systemd:
            target = "\0" + address[1:] if address.startswith("@") else address
            systemd.sendto("\n".join(plain(field) for field in fields).encode(), target)


def status_line(groups: Sequence[GroupStatus]) -> str:
    states = ", ".join(f"{n} {state}" for state, n in Counter(g.state for g in groups).items())
    clients = count(sum(len(group.clients) for group in groups), "client")
    reasons = [f"{group.name}: {group.reason}" for group in groups if group.reason]
    return "; ".join([f"{states or 'no groups'}, {clients}", *reasons[:1]])


async def keep_informed(news: Callable[[], News]) -> None:
    """Feed the watchdog, and show the groups as the unit's status.

    The unit is ready once no group is starting, even if one is down: a failed start would end all.
    """
    ready = False
    while os.environ.get("NOTIFY_SOCKET"):
        now = news()
        remark = "the last reload failed; " if now.reload_failed else ""
        fields = ["WATCHDOG=1", f"STATUS={remark}{status_line(now.groups)}"]
        starting = any(group.state is State.STARTING for group in now.groups)
        ready = ready or (now.has_started and not starting)
        if ready:
            fields.append("READY=1")
        notify(*fields)
        await asyncio.sleep(1 if ready else 0.02)
