"""This module decides when to replace a server, and when to test it. It does no I/O.

A client that is killed with work in flight can wedge its server. The server still looks healthy,
but every later client hangs as it initialises CUDA. So a server that a client has left is
replaced once it is idle. While it has other clients, a canary connects to it as a client would.
"""

import math
from collections.abc import Mapping
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from mps_agent.model.reasons import Code
from mps_agent.model.status import GroupStatus, ViolationKind

IDLE_FOR = 1.0  # before a server is asked to exit
EXIT_WITHIN = 1.0  # after that, it is ended by a signal
MAX_REPLACEMENTS = 3  # in one period, so that many short jobs do not keep the GPU restarting
PERIOD = 60.0
CONNECT_WITHIN = 5.0  # a client that holds no memory after this seems stuck
CANARY_DEADLINE = 10.0
CANARY_INTERVAL = 10.0  # at least, from one canary's start to the next one's
END_STUCK_AFTER = 60.0


class Step(Enum):
    ASK_TO_EXIT = auto()  # the server refuses if a client has just come
    END = auto()
    RUN_CANARY = auto()


class ProbeResult(Struct, frozen=True):
    server: int | None
    listed: frozenset[int] = frozenset()  # its live clients, by the daemon's list
    arrived: frozenset[int] = frozenset()  # since the last look, by the log
    queued: frozenset[int] = frozenset()  # those of them that found no server ready
    alive: frozenset[int] = frozenset()  # of those that have arrived at any time
    holders: frozenset[int] = frozenset()  # the clients that hold GPU memory, or may
    other_users: frozenset[int] = frozenset()  # these wait for a server of their own uid
    refused_to_exit: bool = False
    is_active: bool = True
    unready_for: float = 0.0


class Watch(Struct, frozen=True):
    """This is what is known of the present server. The last two fields outlast it."""

    server: int | None = None
    clients: frozenset[int] = frozenset()
    unlisted: frozenset[int] = frozenset()  # those of them that only the log has named
    served: frozenset[int] = frozenset()  # those that do not hang, even if they hold no memory now
    connecting: Mapping[int, float] = {}  # those that hold no memory yet, and since when
    left_at: float | None = None  # when a client last left
    asked_at: float | None = None  # when it was asked to exit
    refused_to_exit: bool = False
    in_doubt: bool = False  # a canary is due
    wedged: bool = False
    next_canary: float = -math.inf
    replacements: tuple[float, ...] = ()  # when the last few began


def as_left(last: GroupStatus | None) -> Watch:
    """Return what the last agent knew, so that a client which has left since is noticed."""
    if not last or not last.servers:
        return Watch()
    wedged = last.reason_code == Code.SERVER_WEDGED
    lost = (each for each in last.violations if wedged and each.kind == ViolationKind.CUT_OFF)
    hung = frozenset(pid for violation in lost for pid in violation.pids)
    clients = hung.union(client.pid for client in last.clients)
    return Watch(last.servers[0].pid, clients, hung, clients - hung, wedged=wedged)


def observe(w: Watch, look: ProbeResult, now: float) -> Watch:
    if w.server not in (None, look.server):
        w = Watch(next_canary=w.next_canary, replacements=w.replacements)
    if w.asked_at is not None:  # whoever is queued now waits for the next server
        look = replace(look, arrived=look.arrived - look.queued)
    unlisted = (w.unlisted | look.arrived) & look.alive - look.listed
    clients = (look.listed | unlisted) - look.other_users
    if (w.clients | look.arrived) - clients - look.other_users and look.server:
        w = replace(w, left_at=now, in_doubt=True, asked_at=None, refused_to_exit=False)
    if clients and w.asked_at is not None:  # it came as the server was asked to exit
        w = replace(w, asked_at=None, in_doubt=True)

    since = dict.fromkeys(look.arrived, now) | dict(w.connecting)
    connecting = {pid: at for pid, at in since.items() if pid in clients - look.holders}
    stuck = {pid for pid, at in connecting.items() if now - at >= CONNECT_WITHIN}
    return replace(
        w,
        server=look.server,
        clients=clients,
        unlisted=unlisted,
        served=(w.served | look.holders) & clients,
        connecting={pid: at for pid, at in connecting.items() if pid not in stuck},
        refused_to_exit=w.refused_to_exit or look.refused_to_exit,
        in_doubt=w.in_doubt or bool(stuck),
    )


def next_step(w: Watch, look: ProbeResult, now: float) -> Step | None:
    if w.server is None:
        return None
    is_stuck = look.unready_for >= END_STUCK_AFTER and not look.listed
    if (w.wedged or is_stuck) and not look.holders:
        return Step.END
    if not look.is_active:
        return None
    if is_to_be_replaced(w, now) and not look.holders:
        if w.asked_at is not None:
            return Step.END if now - w.asked_at >= EXIT_WITHIN else None
        return Step.ASK_TO_EXIT if now - (w.left_at or 0) >= IDLE_FOR else None
    # While another user waits for the server to exit, a canary would only wait behind that one.
    return Step.RUN_CANARY if w.in_doubt and now >= w.next_canary and not look.other_users else None


def is_to_be_replaced(w: Watch, now: float) -> bool:
    """Say whether the server is idle after a client, and it is its turn to be replaced."""
    recent = [at for at in w.replacements if now - at < PERIOD]
    has_turn = w.asked_at is not None or len(recent) < MAX_REPLACEMENTS
    return w.left_at is not None and not w.clients and not w.refused_to_exit and has_turn


def began(w: Watch, step: Step, now: float) -> Watch:
    if step is Step.ASK_TO_EXIT:
        return replace(w, asked_at=now, replacements=(*w.replacements, now)[-MAX_REPLACEMENTS:])
    if step is Step.RUN_CANARY:
        return replace(w, in_doubt=False, next_canary=now + CANARY_INTERVAL)
    return w


def judged(w: Watch, hung: bool | None, now: float) -> Watch:
    """Fold in a canary's outcome. None is an error, which proves nothing either way."""
    wedged = w.wedged if hung is None else hung
    if wedged:  # it is tested again, in case the verdict was wrong
        return replace(w, wedged=True, in_doubt=True, next_canary=now + 2 * CANARY_INTERVAL)
    # A server that lets a canary in has let its other clients in too.
    return replace(w, wedged=False, served=w.clients if hung is False else w.served)
