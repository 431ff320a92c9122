"""This module tells a group's status to its log and its files, whenever there is news."""

from collections.abc import Sequence

from msgspec.structs import replace

from mps_agent.model.events import Event, EventCode
from mps_agent.model.reasons import Code
from mps_agent.model.status import Gate, GroupStatus, State
from mps_agent.model.text import sentences
from mps_agent.service.logs import Log
from mps_agent.supervisor import incidents
from mps_agent.supervisor.adapters import GroupDirectory
from mps_agent.supervisor.desired import Tenant
from mps_agent.supervisor.health import Health
from mps_agent.supervisor.recorder import EventRecorder


class StatusPublisher:
    """The publisher remembers what it last logged and wrote, so that it repeats neither."""

    def __init__(self, directory: GroupDirectory, log: Log, events: EventRecorder) -> None:
        self._directory = directory
        self._log = log
        self._events = events
        self._published: tuple[GroupStatus, Gate] | None = None
        self._logged = ""

    def log_state(self, status: GroupStatus, health: Health, tenants: Sequence[Tenant]) -> None:
        """Log the state if it has changed. New trouble and the recovery from it are events."""
        line = f"{status.state}: {status.reason}" if status.reason else str(status.state)
        if status.state is State.READY:
            line += f": daemon {status.daemon_pid} gives each client {status.limits}"
        elif status.state is State.DOWN:
            line += "; retrying"
        if status.pending:
            line += f"; {status.pending}"
        if status.state in (State.DOWN, State.DEGRADED):
            line = sentences(line, status.advice)
        if line == self._logged:
            return
        self._logged = line
        trouble = incidents.trouble_code(status, health)
        recorded = self._events.ongoing.get("trouble", set())
        if trouble and trouble not in recorded:
            concerns_all = trouble in (Code.GPU_UNHEALTHY, Code.SERVER_WEDGED)
            concerned = tenants if concerns_all else ()
            self._events.follow(
                "trouble", {trouble: Event.of(trouble, line, (), map(str, concerned))}
            )
        elif recorded and status.state is State.READY:
            self._events.follow("trouble", {})
            self._events.record(EventCode.RECOVERED, line)
        else:
            bad = status.state in (State.DOWN, State.DEGRADED)
            (self._log.warning if bad else self._log.info)("%s", line)

    def publish(
        self, status: GroupStatus, gate: Gate, daemon_answered: bool, heartbeat: bool
    ) -> None:
        """Write the status if it has news. Figures that change at every probe wait for a beat."""
        news = replace(status, probe_seconds=None, sampled_monotonic=None, limits_verified_at=None)
        if news.state is State.STARTING and not daemon_answered:
            news = replace(news, daemon_pid=None)  # a write takes as long as a step of a launch
        latest = news, gate
        if heartbeat or latest != self._published:
            written = self._directory.publish(status, gate)
            self._published = latest if written else None

    def close_gate(self) -> None:
        """Close the gate until the next status is published, even if that one has no news."""
        self._directory.close_gate()
        self._published = None
