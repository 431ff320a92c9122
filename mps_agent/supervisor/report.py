"""Gathers what a supervisor's parts know into one `GroupStatus`."""

import time

from mps_agent import __version__
from mps_agent.linux import procfs
from mps_agent.model.gpu import Usage
from mps_agent.model.limits import PRIORITIES, Limits
from mps_agent.model.status import GpuStatus, GroupStatus, ServerStatus, State
from mps_agent.model.text import listing
from mps_agent.supervisor import health
from mps_agent.supervisor.chores import Chores
from mps_agent.supervisor.machine import Phase
from mps_agent.supervisor.policy import verdict
from mps_agent.supervisor.runner import DaemonRunner
from mps_agent.supervisor.usage import UsageTracker


def report(
    loop: DaemonRunner, ledger: UsageTracker, chores: Chores, simulated: bool
) -> GroupStatus:
    m, daemon, spec, now = loop.machine, loop.daemon, loop.spec, time.monotonic()
    reading = daemon.reading if m.phase is Phase.RUNNING else None
    process = daemon.family.daemon if m.phase is Phase.RUNNING else None
    ledger.arrivals.note_daemon(reading.in_force if reading and not m.misses else None, now)
    ledger.update()
    tenants = ledger.tenant_statuses(loop.health.faulted_clients)

    state, reason = verdict(m, loop.health, chores.orphans, loop.expects_server, now)
    if loop.health.fault and state is State.DEGRADED and loop.health.faulted_clients:
        pods = [f"{t.namespace}/{t.name}" for t in tenants if t.must_restart]
        pids = sorted(loop.health.faulted_clients)
        reason += f"; restart {listing(pods, 20) if pods else 'pid ' + listing(pids, 20)}"
    elif state is State.READY and chores.mode_problem:
        state, reason = State.DEGRADED, chores.mode_problem
    elif state is State.READY and chores.exclusive and chores.mode_applied is None:
        state, reason = State.STARTING, "setting the compute mode"

    servers = [(s.pid, s.state, s.limits) for s in reading.servers] if reading else []
    servers += [(pid, "ORPHANED", None) for pid in daemon.family.orphans]
    priority = reading.priority if reading else None
    memory, gpu = (ledger.last.usage or Usage()).others, spec.gpu
    return GroupStatus(
        name=spec.paths.name,
        state=state,
        reason=reason,
        agent_version=__version__,
        simulated=simulated,
        source=spec.options.source,
        gpu=GpuStatus(gpu.uuid, gpu.name, gpu.memory_mib, gpu.driver_version),
        daemon_pid=process.pid if process else None,
        probe_seconds=loop.probe_seconds if reading else None,
        multi_user=daemon.multi_user,
        restarts=sum(number for _, number in m.restarts),
        restart_causes={cause.value: number for cause, number in m.restarts},
        limits=reading.in_force if reading else Limits(),
        wanted_limits=spec.limits,
        client_priority=None if priority is None else PRIORITIES[priority],
        servers=[
            ServerStatus(pid, phase, procfs.uid_of(pid), memory.get(pid), limits)
            for pid, phase, limits in servers
        ],
        clients=ledger.account.clients,
        other_processes=ledger.account.others,
        usage_known=ledger.account.known,
        violations=ledger.violations(),
        waiting_clients=[queued.pid for queued in health.waiting(loop.health, now)],
        tenants=tenants,
        tenants_known=ledger.tenants_known,
    )
