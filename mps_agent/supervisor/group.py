"""One supervised group, as its callers see it."""

import asyncio
import time
from collections.abc import Sequence

from msgspec.structs import replace

from mps_agent import __version__
from mps_agent.errors import AgentError
from mps_agent.gpu.meter import Meter
from mps_agent.gpu.model import Usage
from mps_agent.groups.claim import Claim
from mps_agent.groups.status import (
    HEARTBEAT_INTERVAL,
    ClientStatus,
    GpuStatus,
    GroupStatus,
    ServerStatus,
    State,
    TenantStatus,
)
from mps_agent.limits import Limits
from mps_agent.supervisor import health, machine
from mps_agent.supervisor.admin import AdminServer
from mps_agent.supervisor.loop import Loop
from mps_agent.supervisor.machine import Phase
from mps_agent.supervisor.publisher import Publisher
from mps_agent.supervisor.requests import Requests
from mps_agent.supervisor.spec import Driver, GroupSpec, Tenant
from mps_agent.supervisor.verdict import Orphans, verdict
from mps_agent.system import procfs
from mps_agent.system.logs import Complaint, group_log
from mps_agent.system.waiting import Changes
from mps_agent.text import count

QUICK_LOOK = 0.25  # all that a stop can spare for a daemon or driver that may be hung


class Supervisor:
    def __init__(self, spec: GroupSpec, driver: Driver, claim: Claim | None = None) -> None:
        self.name = spec.paths.name
        self.log = group_log(self.name)
        self.claim = claim or Claim(spec.paths)
        self.changes = Changes()
        self.loop = Loop(spec, driver, self.claim, self.log, self._changed)
        self.status = GroupStatus(name=self.name, state=State.STARTING)
        self.tenants: Sequence[Tenant] = ()
        self.tenants_known: bool | None = None
        self._driver = driver
        self._meter = Meter(driver.gpus, spec.gpu.uuid, self.log)
        self._publisher = Publisher(self.claim, self.log)
        self._admin = AdminServer(spec.paths.admin_socket, Requests(self).answer)
        self._repairs = Complaint(self.log, "repairing the group's directory")
        self._chores: asyncio.Task[None] | None = None
        self._judged: list[int] = []  # orphans that have been looked at and kept
        self._leaving: str | None = None

    def start(self) -> None:
        spec = self.loop.spec
        simulated = "SIMULATED " if self._driver.simulated else ""
        self.log.info("supervising %s%s in %s", simulated, spec.gpu, spec.paths.directory)
        self.loop.handle(machine.Start())
        self._chores = asyncio.create_task(self._keep_house())

    def set_limits(self, limits: Limits) -> None:
        if limits != self.loop.spec.limits:
            self.loop.spec = replace(self.loop.spec, limits=limits)
            self.loop.handle(machine.Nudge())

    def set_tenants(self, tenants: Sequence[Tenant], known: bool) -> None:
        if (tenants, known) != (self.tenants, self.tenants_known):
            self.tenants, self.tenants_known = tenants, known
            self._changed()

    def clients(self) -> list[int]:
        """Everyone who may be a client, by any account: a doubt must not cut anyone off."""
        listed = {pid for pid in self.loop.daemon.clients if pid == 0 or procfs.exists(pid)}
        return sorted(listed | self._meter.clients() | self.loop.daemon.family.stranded)

    async def refresh(self, deadline: float) -> None:
        """Ask the daemon and the driver afresh, as far as they answer in time."""
        loop, probes = self.loop, self.loop.probes

        def asked() -> bool:
            m = loop.machine
            return loop.probes > probes or m.phase is not Phase.RUNNING or m.misses > 0

        loop.handle(machine.Nudge())
        await asyncio.gather(
            self.changes.until(asked, deadline), self._meter.sample(min(deadline, 1.0))
        )

    async def drain(self) -> None:
        """Keep serving until no client is left. The caller sets the deadline."""
        await self.refresh(QUICK_LOOK)
        while clients := self.clients():
            self._leaving = f"waiting for {count(len(clients), 'client')} to leave"
            self._changed()
            await asyncio.sleep(QUICK_LOOK)
            await self.refresh(QUICK_LOOK)

    async def stop(self) -> None:
        """Reap everything. The caller still holds `claim`, to release or remove."""
        clients = self.clients()
        self._leaving = f"cutting off {count(len(clients), 'client')}" if clients else ""
        if self._chores:
            self._chores.cancel()
        self.loop.handle(machine.Stop())
        await self.changes.until(lambda: self.loop.machine.phase is Phase.STOPPED)
        if stuck := self.loop.daemon.family.orphans:
            self.log.error("%s", Orphans(stuck, (), unknown=False))
        self._admin.close(unlink=self.claim.held)
        self._publisher.close()
        self.loop.daemon.log.close()

    async def _keep_house(self) -> None:
        """The heartbeat, and all else that must go on whatever the daemon does."""
        family = self.loop.daemon.family

        def something_new() -> bool:
            unserved = self.claim.held and not self._admin.started
            return unserved or not set(family.orphans) <= set(self._judged)

        while True:
            try:
                await self._repair()
                await self._judge_orphans()
                self._changed(heartbeat=True)
            except Exception:
                self.log.exception("internal error")
                await asyncio.sleep(HEARTBEAT_INTERVAL)
            await self.changes.until(something_new, HEARTBEAT_INTERVAL)

    async def _repair(self) -> None:
        if not self.claim.held and not self._admin.started:
            return  # the first claim is the launch's to make, and to report on
        try:
            self._admin.started = True
            self.claim.take()
            await self._admin.listen()
        except (AgentError, OSError) as error:
            self._repairs.failed(error)
        else:
            self._repairs.worked()
            self.loop.daemon.family.save()

    async def _judge_orphans(self) -> None:
        family = self.loop.daemon.family
        orphans = family.orphans  # before sampling, so that the sample is newer than they are
        usage = await self._meter.sample()
        if orphans and orphans == family.orphans and usage and not self._stranded():
            await family.end_orphans()
            for pid in set(orphans) - set(family.orphans):
                self.log.info("ended server %d, which had no daemon and no client", pid)
            self.loop.handle(machine.Nudge())
        self._judged = orphans

    def _stranded(self) -> set[int]:
        """The clients that the present daemon does not account for."""
        return set(self.clients()) - self.loop.daemon.clients

    def _changed(self, heartbeat: bool = False) -> None:
        self.status = self._describe()
        m = self.loop.machine
        self._publisher.publish(self.status, m.answered and not m.misses, heartbeat)
        self.changes.announce()

    def _describe(self) -> GroupStatus:
        loop, daemon, spec = self.loop, self.loop.daemon, self.loop.spec
        usage, orphans = self._meter.usage or Usage(), daemon.family.orphans
        kept = [pid for pid in orphans if pid in self._judged]
        state, reason = verdict(
            loop.machine,
            loop.health,
            Orphans(kept, self._stranded(), self._meter.usage is None) if kept else None,
            loop.expects_server,
            time.monotonic(),
        )
        if self._leaving is not None:
            state, reason = State.STOPPING, self._leaving
        running = loop.machine.phase is Phase.RUNNING
        reading = daemon.reading if running else None
        servers = [(s.pid, s.state, s.limits) for s in reading.servers] if reading else []
        servers += [(pid, "ORPHANED", None) for pid in orphans]
        return GroupStatus(
            name=self.name,
            state=state,
            reason=reason,
            agent_version=__version__,
            simulated=self._driver.simulated,
            gpu=GpuStatus(
                spec.gpu.uuid, spec.gpu.name, spec.gpu.memory_mib, spec.gpu.driver_version
            ),
            daemon_pid=daemon.family.daemon.pid if running and daemon.family.daemon else None,
            multi_user=daemon.multi_user,
            restarts=sum(number for _, number in loop.machine.restarts),
            restart_causes={cause.value: number for cause, number in loop.machine.restarts},
            limits=reading.in_force if reading else Limits(),
            wanted_limits=spec.limits,
            servers=[
                ServerStatus(pid, server_state, procfs.uid_of(pid), usage.others.get(pid), limits)
                for pid, server_state, limits in servers
            ],
            clients=[ClientStatus(pid, usage.mps_clients.get(pid)) for pid in self.clients()],
            waiting_clients=[q.pid for q in health.waiting(loop.health, time.monotonic())],
            tenants=[
                TenantStatus(t.namespace, t.name, t.uid, t.mps, t.share) for t in self.tenants
            ],
            tenants_known=self.tenants_known,
        )
