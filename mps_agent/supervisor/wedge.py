"""Decides when to test a server, and when to replace it. It does no I/O.

A client that is killed with work in flight can wedge its server. The server still looks healthy,
but every later client hangs as it makes its context. So when a client has left, a canary asks,
and only a server that hangs it is replaced.
"""

import math
from collections.abc import Mapping
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from mps_agent.model.codes import Code, ViolationKind
from mps_agent.model.status import GroupStatus
from mps_agent.mps.canary import Outcome

CONNECT_WITHIN = 5.0  # a client that holds no memory after this seems stuck
CANARY_DEADLINE = 10.0
CANARY_INTERVAL = 10.0  # at least, from one canary's start to the next one's, on a busy server
IDLE_FOR = 1.0  # a server without clients is tested after this, however recent the last canary
END_STUCK_AFTER = 60.0


class CanaryStep(Enum):
    END = auto()
    RUN_CANARY = auto()


class ProbeResult(Struct, frozen=True):
    server: int | None
    listed: frozenset[int] = frozenset()  # its live clients, by the daemon's list
    arrived: frozenset[int] = frozenset()  # since the last look, by the log
    alive: frozenset[int] = frozenset()  # of those that have arrived at any time
    holders: frozenset[int] = frozenset()  # the clients that hold GPU memory, or may
    measured: frozenset[int] = frozenset()  # those of them for which NVML shows memory
    other_users: frozenset[int] = frozenset()  # these wait for a server of their own uid
    is_active: bool = True
    unready_for: float = 0.0

    @property
    def takes_a_canary(self) -> bool:
        """While another user waits for the server to exit, a canary would only be in the way."""
        return self.server is not None and self.is_active and not self.other_users


class ServerRecord(Struct, frozen=True):
    """What is known of the present server. The last two fields outlast it."""

    server: int | None = None
    clients: frozenset[int] = frozenset()
    unlisted: frozenset[int] = frozenset()  # those of them that only the log has named
    served: frozenset[int] = frozenset()  # those that do not hang, even if they hold no memory now
    connecting: Mapping[int, float] = {}  # those that hold no memory yet, and since when
    newcomers: frozenset[int] = frozenset()  # those that came after the last one left
    left_at: float = -math.inf  # when a client last left
    in_doubt: bool = False
    is_asked: bool = False  # a canary has begun since the last cause for doubt
    hangs: int = 0  # the verdicts in a row that it is wedged
    next_canary: float = -math.inf
    canary_works: bool = False  # one has been seen to make a context on this GPU

    @property
    def stuck(self) -> frozenset[int]:
        """The clients that were never served. A newcomer is given a moment first."""
        return self.clients - self.served - frozenset(self.connecting)

    @property
    def would_convict(self) -> bool:
        """Whether a canary's hang would show a wedge, and not that canaries cannot work here."""
        return self.in_doubt and self.is_asked and (self.canary_works or bool(self.stuck))


def as_left(last: GroupStatus | None) -> ServerRecord:
    """Return what the last agent knew, so that a client which has left since is noticed.

    Its clients count as served, even without memory: one may have freed all that it had.
    """
    if not last or not last.servers:
        return ServerRecord()
    wedged = last.reason_code == Code.SERVER_WEDGED
    lost = (each for each in last.violations if wedged and each.kind == ViolationKind.CUT_OFF)
    hung = frozenset(pid for violation in lost for pid in violation.pids)
    clients = hung.union(client.pid for client in last.clients)
    watch = ServerRecord(last.servers[0].pid, clients, hung, clients - hung)
    return replace(watch, in_doubt=True, hangs=1, canary_works=True) if wedged else watch


def doubted(w: ServerRecord) -> ServerRecord:
    return replace(w, in_doubt=True, is_asked=False)


def observe(w: ServerRecord, look: ProbeResult, now: float) -> ServerRecord:
    if w.server not in (None, look.server):
        w = ServerRecord(next_canary=w.next_canary, canary_works=w.canary_works)
    unlisted = (w.unlisted | look.arrived) & look.alive - look.listed
    clients = (look.listed | unlisted) - look.other_users
    newcomers = w.newcomers | look.arrived
    if (w.clients | look.arrived) - clients - look.other_users and look.server:
        w, newcomers = replace(doubted(w), left_at=now), frozenset()

    since = dict.fromkeys(look.arrived, now) | dict(w.connecting)
    connecting = {pid: at for pid, at in since.items() if pid in clients - look.holders}
    overdue = {pid for pid, at in connecting.items() if now - at >= CONNECT_WITHIN}
    if overdue and not w.would_convict:
        w = doubted(w)
    elif newcomers & look.measured - w.served:  # that is all that a canary could show
        w = replace(w, in_doubt=False, hangs=0)
    return replace(
        w,
        server=look.server,
        clients=clients,
        unlisted=unlisted,
        served=(w.served | look.holders) & clients,
        connecting={pid: at for pid, at in connecting.items() if pid not in overdue},
        newcomers=newcomers & clients,
    )


def next_step(w: ServerRecord, look: ProbeResult, now: float) -> CanaryStep | None:
    if w.server is None:
        return None
    is_wedged = w.hangs >= (2 if w.clients else 1)
    is_stuck = look.unready_for >= END_STUCK_AFTER and not look.listed
    if (is_wedged or is_stuck) and not look.holders:
        return CanaryStep.END
    is_idle = not w.clients and now >= w.left_at + IDLE_FOR
    is_due = now >= w.next_canary or (is_idle and not w.hangs)
    return CanaryStep.RUN_CANARY if w.in_doubt and is_due and look.takes_a_canary else None


def asking(w: ServerRecord, now: float) -> ServerRecord:
    return replace(w, is_asked=True, next_canary=now + CANARY_INTERVAL)


def judged(w: ServerRecord, outcome: Outcome, now: float) -> ServerRecord:
    """Fold in a canary's outcome. An error proves nothing either way."""
    still_in_doubt = w.in_doubt and not w.is_asked
    if not (outcome.hung or outcome.error):
        # A server that lets a canary in has let its other clients in too.
        return replace(w, in_doubt=still_in_doubt, hangs=0, served=w.clients, canary_works=True)
    hangs = w.hangs + (outcome.hung and w.would_convict)
    if hangs:  # it is tested again, in case the verdict was wrong
        pause = 0 if (w.hangs, hangs) == (0, 1) else 2 * CANARY_INTERVAL
        return replace(w, hangs=hangs, next_canary=now + pause)
    return replace(w, in_doubt=still_in_doubt)
