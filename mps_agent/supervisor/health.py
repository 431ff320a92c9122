"""Judges whether a daemon that answers can also serve. It does no I/O.

The daemon answers normally even when no server can start, so this joins its replies with its
log.
"""

from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from mps_agent.model.codes import Code, Reason
from mps_agent.model.limits import Limits
from mps_agent.model.status import GroupStatus
from mps_agent.model.text import listing
from mps_agent.mps.log import ClientHit, ClientQueued, GpuFault, Note, ServerFailed
from mps_agent.mps.protocol import ACTIVE, FAULT, Reading, Server

STUCK_AFTER = 10.0
WAITING_AFTER = 3.0
MAX_SERVER_BACKOFF = 30.0
MAX_QUEUED = 100
REFUSED_AFTER = 2  # probes in a row


class Queued(Struct, frozen=True):
    pid: int
    uid: int
    since: float


class Health(Struct, frozen=True):
    """Health is what the probes and the log have shown of the present daemon's servers."""

    servers: tuple[Server, ...] = ()
    mismatch: Reason | None = None
    accepted: tuple[int, Limits] | None = None  # a server's pid, and the last limits that it took
    refusals: int = 0  # the probes since then in which it did not take new ones
    has_served: bool = False
    unready: tuple[int, float] | None = None  # a server's pid, and since when
    failure: ServerFailed | None = None  # until a server has started, also under a later daemon
    cannot_fork: bool = False
    attempts: int = 0
    next_attempt: float = 0.0
    fault: str | None = None
    faulted_clients: frozenset[int] = frozenset()
    queued: tuple[Queued, ...] = ()

    @property
    def refuses_limits(self) -> bool:
        return self.refusals >= REFUSED_AFTER


def as_left(last: GroupStatus | None) -> Health:
    """Return what the last agent knew, as far as only a new attempt could show it again."""
    failed = last and last.reason_code == Code.SERVER_FAILED
    return Health(failure=ServerFailed("it failed under the last agent") if failed else None)


def observe(
    h: Health, reading: Reading, notes: Sequence[Note], uids: Mapping[int, int], now: float
) -> Health:
    """Fold in one probe. `uids` has the servers and queued clients that are alive."""
    earlier_clients = {pid for server in h.servers for pid in server.clients}
    h = replace(
        h, servers=reading.servers, mismatch=reading.mismatch, cannot_fork=reading.cannot_fork
    )
    for note in notes:
        match note:
            case ServerFailed():
                h = replace(h, failure=note)
            case GpuFault(text):
                h = replace(h, fault=h.fault or text, faulted_clients=frozenset(earlier_clients))
            case ClientHit(pid):
                h = replace(h, faulted_clients=h.faulted_clients | {pid})
            case ClientQueued(pid, uid):
                h = replace(h, queued=(*h.queued, Queued(pid, uid, now))[-MAX_QUEUED:])
    return _follow_queue(_follow_fault(_follow_servers(_follow_limits(h, reading), now)), uids)


def _follow_limits(h: Health, reading: Reading) -> Health:
    """Notice a server that has had the right limits, and does not follow a change of them."""
    server = reading.servers[0] if reading.servers else None
    if server and server.limits == reading.wanted:
        return replace(h, accepted=(server.pid, reading.wanted), refusals=0)
    if not (server and h.accepted and h.accepted[0] == server.pid):
        return replace(h, accepted=None, refusals=0)
    daemon_took_new_limits = reading.defaults == reading.wanted and reading.wanted != h.accepted[1]
    if server.limits is not None and daemon_took_new_limits:
        h = replace(h, refusals=h.refusals + 1)
    if h.refuses_limits and h.accepted:
        return replace(h, mismatch=Code.LIMIT_REFUSED.reason(h.accepted[1], reading.wanted))
    return h


def _is_unready(server: Server) -> bool:
    """Say whether a server cannot serve. One that fails to start reads FAULT without clients."""
    return server.limits is None or (server.state != ACTIVE and not server.clients)


def _follow_servers(h: Health, now: float) -> Health:
    unready = next((s.pid for s in h.servers if _is_unready(s)), None)
    if h.unready and h.unready[0] != unready and now - h.unready[1] >= STUCK_AFTER:
        h = replace(h, failure=h.failure or ServerFailed("the last one got stuck"))
    elif h.attempts > 1 and not h.servers and not h.failure:
        h = replace(h, failure=ServerFailed("it exits at once, and the log does not say why"))
    if unready is None:
        h = replace(h, unready=None)
    elif h.unready is None or h.unready[0] != unready:
        h = replace(h, unready=(unready, now))
    if h.servers and unready is None:
        return replace(h, has_served=True, failure=None, attempts=0, next_attempt=0.0)
    return h


def _follow_fault(h: Health) -> Health:
    clients = frozenset(pid for server in h.servers for pid in server.clients)
    if (clients or h.fault) and any(server.state == FAULT for server in h.servers):
        return replace(h, fault=h.fault or "a fatal GPU error", faulted_clients=clients)
    # Where the server cannot be asked, FAULT lasts until the clients that it hit have left.
    hit = h.faulted_clients & clients
    if hit and not all(server.reports_faults for server in h.servers):
        return replace(h, faulted_clients=hit)
    return replace(h, fault=None, faulted_clients=frozenset())


def _follow_queue(h: Health, uids: Mapping[int, int]) -> Health:
    served = {uids.get(server.pid) for server in h.servers if server.limits is not None}
    clients = {pid for server in h.servers for pid in server.clients}
    waiting = [
        q
        for q in h.queued
        # A client outside the daemon's PID namespace is pid 0, and cannot be followed.
        if (q.pid in uids and q.pid not in clients) or (q.pid == 0 and h.servers)
        if q.uid not in served
    ]
    return replace(h, queued=tuple(waiting))


def wants_server(h: Health, now: float) -> bool:
    return not h.servers and not h.cannot_fork and now >= h.next_attempt


def attempted(h: Health, now: float) -> Health:
    pause = min(MAX_SERVER_BACKOFF, 2.0 ** min(h.attempts, 16))
    return replace(h, attempts=h.attempts + 1, next_attempt=now + pause)


def waiting(h: Health, now: float) -> list[Queued]:
    busy = any(server.clients for server in h.servers)
    return [q for q in h.queued if busy and now - q.since >= WAITING_AFTER]


def problem(h: Health, now: float) -> Reason | None:
    """Say what needs attention, worst first."""
    held = waiting(h, now)
    return refusal(h, now) or h.mismatch or (Code.UID_WAITING.reason(held[0].uid) if held else None)


def refusal(h: Health, now: float, faulted_pods: Collection[str] = ()) -> Reason | None:
    """Say why no new client can be served, worst first."""
    if h.fault:
        hit = ""
        if faulted_pods:
            hit = f": {listing(faulted_pods, 20)}"
        elif h.faulted_clients:
            hit = f": pid {listing(sorted(h.faulted_clients), 20)}"
        return Code.GPU_FAULT.reason(h.fault, hit)
    if h.cannot_fork:
        return Code.DAEMON_CANNOT_FORK.reason()
    if h.unready and now - h.unready[1] >= STUCK_AFTER:
        state = next(server.state for server in h.servers if server.pid == h.unready[0])
        what = "does not report its limits" if state == ACTIVE else f"is stuck in {state}"
        return Code.SERVER_STUCK.reason(h.unready[0], what)
    if h.failure:
        return h.failure.reason
    return None
