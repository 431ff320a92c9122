"""Records a group's events: once, for the log, history, metrics and Kubernetes."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from datetime import UTC, datetime

from mps_agent.linux.cgroups import placement_of
from mps_agent.model.events import MAX_EVENTS, ROUTINE, Event
from mps_agent.model.status import ClientStatus
from mps_agent.model.text import plain
from mps_agent.service.logs import FailureLog, Log
from mps_agent.supervisor.adapters import GroupDirectory
from mps_agent.supervisor.desired import Tenant

MAX_NAMED = 64  # pods, and pids, in one event; MPS takes 60 clients
MAX_OWNERS = 512


class EventRecorder:
    """The recorder takes a group's events. A failure to store one never reaches its caller."""

    def __init__(
        self, directory: GroupDirectory, log: Log, tenants: Callable[[], Sequence[Tenant]]
    ) -> None:
        self._tenants = tenants
        self._directory = directory
        self._log = log
        self._failure_log = FailureLog(log, "writing the history")
        self._owners: dict[int, str] = {}  # the pod of each pid, the most recently seen last
        self._saved_counts: dict[str, int] | None = None
        self._unsaved: deque[Event] = deque(maxlen=MAX_EVENTS)
        self.ongoing: dict[str, set[Hashable]] = {}  # the conditions that were recorded, by topic
        self.unposted: deque[Event] = deque(maxlen=MAX_EVENTS)  # a Kubernetes source empties it

    def record(
        self, code: str, message: str, pids: Iterable[int] = (), pods: Iterable[str] = ()
    ) -> None:
        self.add([Event.of(code, message, pids, pods)])

    def add(self, events: Iterable[Event]) -> None:
        """Record events. Each also concerns the pods that its processes are, or were, in."""
        for event in events:
            self._add(event)

    def follow(self, topic: str, present: Mapping[Hashable, Event], complete: bool = True) -> None:
        """Record each condition that has begun since the last call about this topic.

        Unless the list is `complete`, a condition that it lacks may only seem to have ended.
        """
        before = self.ongoing.get(topic, set())
        self.ongoing[topic] = set(present) if complete else before | set(present)
        self.add(event for key, event in present.items() if key not in before)

    def _add(self, event: Event) -> None:
        pids = list(dict.fromkeys(event.pids))[:MAX_NAMED]
        owners = filter(None, map(self._pod_of, pids))
        pods = list(dict.fromkeys([*event.pods, *owners]))[:MAX_NAMED]
        name = self._directory.paths.name
        event = Event(datetime.now(UTC), name, event.code, plain(event.message), pods, pids)
        level = logging.INFO if event.code in ROUTINE else logging.WARNING
        self._log.log(level, "%s", event.message, extra={"event": event})
        self._unsaved.append(event)
        self.unposted.append(event)

    def _pod_of(self, pid: int) -> str | None:
        if pid in self._owners:
            return self._owners[pid]
        at = placement_of(pid)  # a client can come and cause a fault between two samples
        return next((str(each) for each in self._tenants() if at and each.uid == at.pod_uid), None)

    def note_owners(self, processes: Iterable[ClientStatus]) -> None:
        """Remember whose these processes are: those that an event names have often exited."""
        for process in processes:
            self._owners.pop(process.pid, None)
            if process.pod:
                self._owners[process.pid] = f"{process.namespace}/{process.pod}"
        for pid in list(self._owners)[:-MAX_OWNERS]:
            del self._owners[pid]

    def save(self) -> dict[str, int]:
        """Add the new events to the history if that can be done, and return all counts by code."""
        if (self._unsaved or self._saved_counts is None) and self._directory.held:
            try:
                self._saved_counts = self._directory.add_events(self._unsaved).counts
                self._unsaved.clear()
                self._failure_log.worked()
            except OSError as error:
                self._failure_log.failed(error.strerror)
        return dict(Counter(self._saved_counts) + Counter(event.code for event in self._unsaved))
