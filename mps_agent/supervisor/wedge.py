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
    arrived: frozenset[int] = frozenset()  # since the last probe, by the log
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
    record = ServerRecord(last.servers[0].pid, clients, hung, clients - hung)
    return replace(record, in_doubt=True, hangs=1, canary_works=True) if wedged else record


def doubted(record: ServerRecord) -> ServerRecord:
    return replace(record, in_doubt=True, is_asked=False)


def observe(record: ServerRecord, probe: ProbeResult, now: float) -> ServerRecord:
    if record.server not in (None, probe.server):
        record = ServerRecord(next_canary=record.next_canary, canary_works=record.canary_works)
    unlisted = (record.unlisted | probe.arrived) & probe.alive - probe.listed
    clients = (probe.listed | unlisted) - probe.other_users
    newcomers = record.newcomers | probe.arrived
    if (record.clients | probe.arrived) - clients - probe.other_users and probe.server:
        record, newcomers = replace(doubted(record), left_at=now), frozenset()

    since = dict.fromkeys(probe.arrived, now) | dict(record.connecting)
    connecting = {pid: at for pid, at in since.items() if pid in clients - probe.holders}
    overdue = {pid for pid, at in connecting.items() if now - at >= CONNECT_WITHIN}
    if overdue and not record.would_convict:
        record = doubted(record)
    elif newcomers & probe.measured - record.served:  # that is all that a canary could show
        record = replace(record, in_doubt=False, hangs=0)
    return replace(
        record,
        server=probe.server,
        clients=clients,
        unlisted=unlisted,
        served=(record.served | probe.holders) & clients,
        connecting={pid: at for pid, at in connecting.items() if pid not in overdue},
        newcomers=newcomers & clients,
    )


def next_step(record: ServerRecord, probe: ProbeResult, now: float) -> CanaryStep | None:
    if record.server is None:
        return None
    is_wedged = record.hangs >= (2 if record.clients else 1)
    is_stuck = probe.unready_for >= END_STUCK_AFTER and not probe.listed
    if (is_wedged or is_stuck) and not probe.holders:
        return CanaryStep.END
    is_idle = not record.clients and now >= record.left_at + IDLE_FOR
    is_due = now >= record.next_canary or (is_idle and not record.hangs)
    return CanaryStep.RUN_CANARY if record.in_doubt and is_due and probe.takes_a_canary else None


def asking(record: ServerRecord, now: float) -> ServerRecord:
    return replace(record, is_asked=True, next_canary=now + CANARY_INTERVAL)


def judged(record: ServerRecord, outcome: Outcome, now: float) -> ServerRecord:
    """Fold in a canary's outcome. An error proves nothing either way."""
    still_in_doubt = record.in_doubt and not record.is_asked
    if not (outcome.hung or outcome.error):
        # A server that lets a canary in has let its other clients in too.
        return replace(
            record, in_doubt=still_in_doubt, hangs=0, served=record.clients, canary_works=True
        )
    hangs = record.hangs + (outcome.hung and record.would_convict)
    if hangs:  # it is tested again, in case the verdict was wrong
        pause = 0 if (record.hangs, hangs) == (0, 1) else 2 * CANARY_INTERVAL
        return replace(record, hangs=hangs, next_canary=now + pause)
    return replace(record, in_doubt=still_in_doubt)
