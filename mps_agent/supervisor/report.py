"""Puts what a group's parts know into its status, and logs and publishes that."""

import os
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from mps_agent import __version__
from mps_agent.linux.clock import clock
from mps_agent.model.codes import Code, Reason
from mps_agent.model.events import Event
from mps_agent.model.gpu import Usage
from mps_agent.model.limits import Limits
from mps_agent.model.overrides import Overrides
from mps_agent.model.status import (
    AccessStatus,
    GateState,
    GroupStatus,
    ServerStatus,
    State,
    booked_mib,
)
from mps_agent.model.text import sentences
from mps_agent.service.logs import Log
from mps_agent.supervisor import health, incidents
from mps_agent.supervisor.adapters import Daemon, GroupDirectory
from mps_agent.supervisor.desired import Desired, Tenant
from mps_agent.supervisor.gpu import UsageTracker
from mps_agent.supervisor.health import Health
from mps_agent.supervisor.machine import Phase
from mps_agent.supervisor.policy import Decision, Observed
from mps_agent.supervisor.recorder import EventRecorder


class Remarks(Struct, frozen=True):
    """The things that others have found out about a group, for its status to show."""

    pending: str | None = None  # a change of configuration that waits
    pending_mode: str | None = None  # the same, for the daemon's multi-user mode
    setup: Reason | None = None  # why the agent has not finished starting
    access: AccessStatus | None = None
    replaced_pod: str | None = None  # as in the status
    awaits_successor: bool = False
    staying: Reason | None = None
    evicts_all: bool = False  # the agent is about to leave the node
    skipped_gpus: tuple[str, ...] = ()
    actions: Mapping[str, str] = {}  # what enforcement did about each pod, by its UID
    driver_limits: Mapping[str, int] = {}  # by a pod's UID
    units: str | None = None


def report(
    desired: Desired,
    overrides: Overrides,
    observed: Observed,
    decision: Decision,
    daemon: Daemon,
    usage: UsageTracker,
    remarks: Remarks,
) -> GroupStatus:
    machine = observed.machine
    running = machine.phase is Phase.RUNNING
    reading = daemon.reading if running else None
    servers = [(s.pid, s.state, s.limits) for s in reading.servers] if reading else []
    servers += [(pid, "ORPHANED", None) for pid in daemon.orphans]
    memory = (usage.last.usage or Usage()).others
    overridden = overrides.limits(desired.limits) != desired.limits
    booked = booked_mib(tenant for tenant in desired.tenants if not tenant.leaving)
    return GroupStatus(
        name=desired.name,
        state=decision.state,
        reason=decision.reason.message,
        reason_code=decision.reason.code,
        cure=decision.reason.cure or _cure_in_cluster(decision.reason, desired),
        takes_work=decision.takes_work,
        agent_version=__version__,
        agent_pid=os.getpid(),
        simulated=desired.gpu.simulated,
        source=desired.source,
        gpu=desired.gpu.status(remarks.access),
        daemon_pid=daemon.pid if running else None,
        probe_seconds=daemon.probe_seconds if reading else None,
        multi_user=daemon.multi_user,
        has_memory_limits=observed.has_memory_limits,
        restarts=sum(number for _, number in machine.restarts),
        restart_causes={cause.value: number for cause, number in machine.restarts},
        limits=reading.in_force if reading else Limits(),
        limits_verified_at=daemon.verified_at if reading else None,
        proof=observed.proof,
        fixed_limits=observed.fixed_limits,
        wanted_limits=decision.limits,
        configured_limits=desired.limits if overridden else None,
        client_priority=reading.priority if reading else None,
        draining=observed.draining,
        pending=remarks.pending or remarks.pending_mode,
        replaced_pod=remarks.replaced_pod,
        awaits_successor=remarks.awaits_successor,
        staying=remarks.staying,
        units=remarks.units,
        skipped_gpus=list(remarks.skipped_gpus),
        servers=[
            ServerStatus(pid, state, daemon.uid_of(pid), memory.get(pid), limits)
            for pid, state, limits in servers
        ],
        clients=usage.account.clients,
        other_processes=usage.account.others,
        usage_known=usage.account.known,
        sampled_monotonic=usage.last.taken_at if usage.account.known else None,
        violations=[
            replace(v, action=remarks.actions.get(v.pod_uid or "")) for v in usage.violations
        ],
        waiting_clients=[queued.pid for queued in health.waiting(observed.health, clock())],
        bookings=usage.last.bookings,
        booking_rules=desired.booking_rules,
        tenants=[
            replace(t, driver_limit_mib=remarks.driver_limits.get(t.uid)) for t in usage.tenants
        ],
        shortfall_mib=max(0, booked - (desired.gpu.usable_mib or booked)),
        tenants_known=desired.tenancy.known if desired.tenancy else None,
    )


def _cure_in_cluster(reason: Reason, desired: Desired) -> str:
    """Return the cure in commands for someone who reads Events and logs through kubectl."""
    if desired.node and reason.code and "{tool}" in (code := Code.of(reason.code)).cure:
        return code.cure_for(f"{desired.node}/{desired.name}", "kubectl mps")
    return ""


class StatusPublisher:
    """The publisher remembers what it last logged and wrote, so that it repeats neither."""

    def __init__(self, directory: GroupDirectory, log: Log, events: EventRecorder) -> None:
        self._directory = directory
        self._log = log
        self._events = events
        self._published: tuple[GroupStatus, GateState] | None = None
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
        if status.reason_code == Code.GPU_FAULT:  # it has its event, and its end needs one too
            self._events.ongoing["trouble"] = {Code.GPU_FAULT}
        recorded = self._events.ongoing.get("trouble", set())
        if trouble and trouble not in recorded:
            concerns_all = trouble in (Code.GPU_UNHEALTHY, Code.SERVER_WEDGED, Code.LIMITS_IGNORED)
            concerned = tenants if concerns_all else ()
            self._events.follow(
                "trouble", {trouble: Event.of(trouble, line, (), map(str, concerned))}
            )
        elif recorded and status.state is State.READY:
            self._events.follow("trouble", {})
            self._events.record(Code.RECOVERED, line)
        else:
            bad = status.state in (State.DOWN, State.DEGRADED)
            (self._log.warning if bad else self._log.info)("%s", line)

    def publish(
        self, status: GroupStatus, gate: GateState, daemon_answered: bool, heartbeat: bool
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
