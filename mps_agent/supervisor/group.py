"""One supervised group, as its callers see it."""

import asyncio
from collections.abc import Sequence

from msgspec.structs import replace

from mps_agent.linux.logs import group_log
from mps_agent.linux.service import Background
from mps_agent.linux.waiting import Changes, in_thread, within
from mps_agent.model.errors import AgentError
from mps_agent.model.limits import Limits, lowest
from mps_agent.model.status import GroupStatus, State
from mps_agent.model.text import count
from mps_agent.nvml.compute_mode import ComputeMode
from mps_agent.nvml.device import SAMPLE_DEADLINE, Meter
from mps_agent.rundir.lock import GroupLock
from mps_agent.rundir.overrides import OverridesFile
from mps_agent.supervisor import machine
from mps_agent.supervisor.admin import AdminServer
from mps_agent.supervisor.chores import Chores
from mps_agent.supervisor.desired import Backend, GroupSpec, Options, Tenant
from mps_agent.supervisor.machine import Phase
from mps_agent.supervisor.policy import Orphans
from mps_agent.supervisor.publisher import Publisher
from mps_agent.supervisor.report import report
from mps_agent.supervisor.requests import Requests
from mps_agent.supervisor.runner import DaemonRunner
from mps_agent.supervisor.usage import UsageTracker

QUICK_LOOK = 0.25  # all that a stop can spare for a daemon or driver that may be hung
LET_GO_DEADLINE = 10.0


class Group:
    def __init__(self, spec: GroupSpec, driver: Backend, claim: GroupLock | None = None) -> None:
        self.name, self.driver = spec.paths.name, driver
        self.log = log = group_log(self.name)
        self.claim = claim or GroupLock(spec.paths)
        self.changes = Changes()
        self.status = GroupStatus(name=self.name, state=State.STARTING)
        self.loop = DaemonRunner(spec, driver, self.claim, log, self.publish)
        self.ledger = UsageTracker(
            spec.gpu, Meter(driver.gpus, spec.gpu.uuid, log), self.loop.daemon, log
        )
        self._admin = AdminServer(spec.paths.admin_socket, Requests(self).answer)
        mode = ComputeMode(driver.gpus, spec.paths.root, spec.gpu.uuid)
        self.book = OverridesFile(spec.paths, spec.gpu.uuid)
        self.chores = Chores(self.loop, self.ledger, self.claim, self._admin, mode, self.book, log)
        self.configured = spec.limits  # before an operator's overrides
        self.drains = 0  # requests that are waiting for the clients
        self.pending: str | None = None
        self._ceiling = Limits()  # what its tenants need
        self._publisher = Publisher(self.claim, log)
        self._tasks = Background()
        self._sampling: asyncio.Task[object] | None = None
        self._started = False
        self._leaving: str | None = None

    def start(self) -> None:
        spec, self._started = self.loop.spec, True
        simulated = "SIMULATED " if self.driver.simulated else ""
        self.log.info("supervising %s%s in %s", simulated, spec.gpu, spec.paths.directory)
        if self.book.problem:
            self.log.warning("%s", self.book.problem)
        self.configure(self.configured)
        if self.book.orders.stopped:
            self._tasks.run(self._stay_stopped())
        else:
            self.loop.handle(machine.Start())
        self._tasks.run(self.chores.run(self.changes, lambda: self.publish(heartbeat=True)))

    def configure(self, limits: Limits, options: Options | None = None) -> None:
        """Takes effect without a restart, but for multi-user mode."""
        spec, book, ledger = self.loop.spec, self.book, self.ledger
        self.configured, book.orders = limits, book.orders.under(limits)
        limits = lowest([book.orders.limits(limits), self._ceiling])
        wanted = replace(spec, limits=limits, options=options or spec.options)
        # The exclusive mode would shut out a pod that never asked for MPS.
        all_mps = bool(ledger.tenants) and all(tenant.mps for tenant in ledger.tenants)
        harmless = ledger.tenants_known is None or (ledger.tenants_known and all_mps)
        self.chores.exclusive = wanted.options.exclusive and harmless
        if wanted != spec:
            self.loop.spec = wanted
            self.loop.handle(machine.ProbeRequested())

    def set_tenants(self, tenants: Sequence[Tenant], known: bool, ceiling: Limits) -> None:
        """Oldest first."""
        ledger = self.ledger
        if (tenants, known, ceiling) != (ledger.tenants, ledger.tenants_known, self._ceiling):
            ledger.tenants, ledger.tenants_known, self._ceiling = tenants, known, ceiling
            self.configure(self.configured)
            self.publish()

    def clients(self) -> list[int]:
        return sorted(self.ledger.clients())

    async def refresh(self, deadline: float) -> None:
        """Ask the daemon and the driver afresh, as far as they answer in time."""
        loop, probes = self.loop, self.loop.probes
        if loop.machine.phase is Phase.STOPPED:
            return  # a sample would open the GPU again

        def asked() -> bool:
            m = loop.machine
            return loop.probes > probes or m.phase is not Phase.RUNNING or m.misses > 0

        if self._sampling is None or self._sampling.done():
            self._sampling = asyncio.create_task(self.ledger.sample())
        loop.handle(machine.ProbeRequested())
        await asyncio.gather(
            self.changes.until(asked, deadline), within(min(deadline, 1), [self._sampling])
        )

    async def drain(self) -> None:
        """Keep serving until no client is left. The caller sets the deadline."""
        await self.refresh(QUICK_LOOK)
        while clients := self.clients():
            self._leaving = f"waiting for {count(len(clients), 'client')} to leave"
            self.publish()
            await asyncio.sleep(QUICK_LOOK)
            await self.refresh(QUICK_LOOK)

    async def stop(self) -> None:
        """Reap everything. The caller still holds `claim`, to release or remove."""
        clients = self.clients()
        self._leaving = f"cutting off {count(len(clients), 'client')}" if clients else ""
        self._tasks.cancel()
        await self.reap(QUICK_LOOK)
        self._admin.close(unlink=self.claim.held)
        self._publisher.close()
        self.loop.daemon.log.close()

    async def reap(self, driver_deadline: float) -> None:
        """End daemon and servers, and put the compute mode back."""
        self.loop.handle(machine.Stop())
        await self.changes.until(lambda: self.loop.machine.phase is Phase.STOPPED)
        if stuck := self.loop.daemon.family.orphans:
            self.log.error("%s", Orphans(stuck, (), unknown=False))
        await self.chores.apply_mode(False, driver_deadline)
        if self.chores.mode_problem:
            self.log.error("%s; `mps-agent reap` tries again", self.chores.mode_problem.rstrip("."))

    async def let_go(self) -> None:
        """Leave nothing of ours on the GPU, so that it can be reset."""
        await self.reap(SAMPLE_DEADLINE)
        closing = in_thread(self.driver.gpus.let_go, self.loop.spec.gpu.uuid)
        await within(LET_GO_DEADLINE, [closing])
        self.ledger.forget()
        self.publish()
        if not closing.done():
            raise AgentError("NVML hangs, so the agent still has the GPU open.")
        closing.result()
        if stuck := self.loop.daemon.family.orphans:
            raise AgentError(f"{Orphans(stuck, (), unknown=False)}.")

    async def _stay_stopped(self) -> None:
        """The last agent may have died half-way through the stop."""
        try:
            await self.loop.take_group()
            self.loop.handle(machine.Start())  # called off at once, before anything is launched
            await self.let_go()
        except AgentError as error:
            self.log.error("%s", error)

    def publish(self, heartbeat: bool = False) -> None:
        if not self._started:
            return
        status = report(self.loop, self.ledger, self.chores, self.driver.simulated)
        overridden = self.configured != self.book.orders.limits(self.configured)
        status = replace(
            status,
            configured_limits=self.configured if overridden else None,
            draining=self.drains > 0,
            pending=self.pending,
        )
        if self._leaving is not None:
            status = replace(status, state=State.STOPPING, reason=self._leaving)
        self.status, m = status, self.loop.machine
        self._publisher.publish(status, m.answered and not m.misses, heartbeat)
        self.changes.announce()
