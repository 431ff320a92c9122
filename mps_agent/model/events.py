"""Events, and the bounded history that keeps them. It does no I/O."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime

import msgspec
from msgspec import Struct

from mps_agent.model.codes import Code
from mps_agent.model.status import Timestamp, Whole
from mps_agent.model.text import listing

MAX_EVENTS = 200
MAX_BYTES = 1 << 17


# These are no trouble: the log has them as `info`, and Kubernetes as `Normal`.
ROUTINE = (
    Code.LIMITS_CHANGED,
    Code.SETTINGS_CHANGED,
    Code.RENAMED,
    Code.START_REQUESTED,
    Code.RECONFIGURED,
    Code.DAEMON_MOVED,
    Code.LIMITS_RENEWED,
    Code.RECOVERED,
    Code.RESTART_REQUESTED,
    Code.STOPPED_BY_OPERATOR,
)


def violation_code(kind: str) -> str:
    """Return the event code of a kind of violation: `OverShare` for `over_share`."""
    return kind.title().replace("_", "")


class Event(Struct, frozen=True):
    time: Timestamp
    group: str
    code: str
    message: str
    pods: list[str] = []  # each as NAMESPACE/NAME
    pids: list[Whole] = []
    node: str | None = None  # only with `--cluster`

    @classmethod
    def of(
        cls, code: str, message: str, pids: Iterable[int] = (), pods: Iterable[str] = ()
    ) -> "Event":
        """Return an event that gets its time and its group when it is recorded."""
        return cls(datetime.fromtimestamp(0, UTC), "", str(code), message, list(pods), list(pids))

    @property
    def text(self) -> str:
        """The message, with the pods that it concerns."""
        return f"{self.message} (pods: {listing(self.pods)})" if self.pods else self.message


class History(Struct, frozen=True):
    """A history has a group's events, oldest first, and counts those that it dropped too."""

    version: int = 1
    events: list[Event] = []
    counts: dict[str, Whole] = {}

    def with_event(self, event: Event) -> "History":
        """Add an event. The noisiest cause makes room for it, so that it flushes only itself."""
        return self.joined(History(events=[event], counts={event.code: 1}))

    def joined(self, later: "History") -> "History":
        """Return both histories as one, within the bounds of one."""
        events = [*self.events, *later.events]
        while len(events) > MAX_EVENTS or len(msgspec.json.encode(events)) > MAX_BYTES:
            of_one_code = _heaviest(events, lambda each: each.code)
            events.remove(_heaviest(of_one_code, lambda each: tuple(each.pods))[0])
        counts = self.counts | {
            code: self.counts.get(code, 0) + n for code, n in later.counts.items()
        }
        return History(events=events, counts=counts)


def _heaviest(events: Sequence[Event], cause: Callable[[Event], object]) -> list[Event]:
    """Return the events of the cause that takes the most room. Of equals, the older one wins."""
    by_cause = defaultdict(list)
    for event in events:
        by_cause[cause(event)].append(event)

    def room(own: list[Event]) -> float:
        return max(len(own) / MAX_EVENTS, len(msgspec.json.encode(own)) / MAX_BYTES)

    return max(by_cause.values(), key=room)


RESTARTS = (
    Code.RECONFIGURED,
    Code.DAEMON_MOVED,
    Code.LIMITS_RENEWED,
    Code.DAEMON_DIED,
    Code.DAEMON_HUNG,
    Code.SOCKET_GONE,
    Code.DAEMON_CANNOT_FORK,
    Code.RESTART_REQUESTED,
)


_REASONS: dict[str, str] = {
    Code.GPU_FAULT: "MpsFault",
    **dict.fromkeys(RESTARTS, "MpsDaemonRestarted"),
}


def event_reason(code: str) -> str:
    """Return the reason of the Kubernetes Event for an event's code."""
    return _REASONS.get(code, f"Mps{code}")
