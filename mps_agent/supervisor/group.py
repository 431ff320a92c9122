"""A group supervises one GPU. Desired state goes in, and status comes out."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from mps_agent import __version__
from mps_agent.linux import keeper
from mps_agent.linux.clock import clock
from mps_agent.model.codes import Code, Reason
from mps_agent.model.errors import AgentError
from mps_agent.model.gpu import too_few_sms
from mps_agent.model.status import (
    HEARTBEAT_INTERVAL,
    GroupStatus,
    State,
    driver_has_memory_limits,
)
from mps_agent.rundir.admin import Progress, Request
from mps_agent.rundir.marks import FixedLimits
from mps_agent.service.deadlines import Changes, within
from mps_agent.service.logs import FailureLog, group_log
from mps_agent.service.tasks import all_tasks
from mps_agent.supervisor import incidents, machine
from mps_agent.supervisor.adapters import Parts
from mps_agent.supervisor.canaries import Canaries
from mps_agent.supervisor.desired import Desired
from mps_agent.supervisor.gpu import GpuControl, HardwareWatch, UsageTracker
from mps_agent.supervisor.machine import Phase
from mps_agent.supervisor.operations import Operations
from mps_agent.supervisor.policy import (
    Decision,
    Observed,
    Orphans,
    Shutdown,
    decide,
    first_needs,
)
from mps_agent.supervisor.recorder import EventRecorder
from mps_agent.supervisor.report import Remarks, StatusPublisher, report
from mps_agent.supervisor.runner import DaemonRunner, DaemonSpec

QUICK_LOOK = 0.25  # all that a stop can spare for a daemon or driver that may be hung
IDLE_LOOK = 0.5


class Group:
    """A group supervises one GPU from the moment that it is made until `close`.

    Whenever anything changes, `_reconcile` asks the policy for a decision, hands that to the
    parts that act on it, and publishes the status.
    """

    def __init__(
        self,
        desired: Desired,
        parts: Parts,
        setup: Reason | None = None,
        renamed_from: "Group | None" = None,
    ) -> None:
        daemon, device, directory = parts.daemon, parts.device, parts.directory
        self.desired = desired
        self.status = GroupStatus(name=desired.name, state=State.STARTING)
        self._daemon = daemon
        self._directory = directory
        self._log = log = group_log(desired.name)
        self.tasks = all_tasks.branch(log)  # they all end with the group
        self.events = EventRecorder(directory, log, lambda: self.desired.tenants)
        last = directory.last_status()
        crashed = last and not renamed_from and incidents.was_interrupted(last)
        interrupted = last if crashed else None
        carries_on = renamed_from.status if renamed_from else interrupted
        hardware = renamed_from.hardware.state if renamed_from else None
        self.hardware: HardwareWatch = HardwareWatch(device, parts.reset_due, self.events, hardware)
        self._usage = UsageTracker(daemon, device, log, self.events, self.hardware, last)
        self._fixed_limits = parts.fixed_limits
        self._canaries = canaries = Canaries(
            daemon, desired.gpu, self._usage, parts.proof, carries_on, self.tasks, log, self._probe
        )
        self._runner = DaemonRunner(
            daemon, directory, log, self.tasks, self.events, self._reconcile, canaries, carries_on
        )
        if renamed_from:
            directory.overrides = renamed_from._directory.overrides  # a full disk may lack them
        self._gpu = GpuControl(device, self._usage, self.hardware, log)
        self._operations = Operations(
            self, self._runner, daemon, self._gpu, directory, self._reconcile
        )
        self._tasks = self.tasks.branch()
        self._changes = Changes()
        self._decision = Decision(
            needs=first_needs(desired, last),
            takes_work=not (interrupted and interrupted.takes_work is False),
        )
        self._failure_log = FailureLog(log, "updating the status")
        self._publisher = StatusPublisher(directory, log, self.events)
        self._shutdown: Shutdown | None = None
        self.remarks = Remarks(setup=setup)

        simulated = "SIMULATED " if desired.gpu.simulated else ""
        log.info("supervising %s%s in %s", simulated, desired.gpu, directory.paths.directory)
        self._warn_of_few_threads(desired, None)
        if interrupted:
            how = keeper.how_the_last_agent_ended()
            message = f"the last agent {how}; version {__version__} takes over what it left running"
            self.events.record(Code.AGENT_RESTARTED, message)
        self._take_setup()
        self._reconcile()
        self._tasks.keep("keeping the directory", self._tend_directory)
        self._tasks.keep("watching the GPU", self._tend_gpu, self._forget_usage)
        self._tasks.keep("reading Xids", self._tend_xids)

    def update(self, desired: Desired) -> None:
        """Change what is wanted. The name and the GPU must stay the same."""
        if desired != self.desired:
            self._warn_of_few_threads(desired, self.desired)
            self.desired = desired
            self._take_setup()
            self._reconcile()

    @property
    def is_stopped(self) -> bool:
        """Whether an operator has stopped the group."""
        return self._directory.overrides.stopped

    @property
    def may_be_exclusive(self) -> bool:
        """Whether the compute mode may shut out a process that does not use MPS."""
        return bool(self._decision.exclusive or self._gpu.exclusive or self._gpu.mode_problem)

    def remark(self, **changes: object) -> None:
        """Change some of the `Remarks` that the status shows."""
        if (remarks := replace(self.remarks, **changes)) != self.remarks:
            self.remarks = remarks
            self._reconcile()

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait for a condition, which is tested at each change. Return whether it holds."""
        return await self._changes.until(condition, timeout)

    async def clients(self, deadline: float = QUICK_LOOK) -> list[int]:
        """Ask the daemon and NVML afresh for the clients, as far as they answer in time."""
        runner = self._runner
        probes = self._runner.probes

        def probed() -> bool:
            return runner.probes > probes or not runner.machine.responsive

        if runner.machine.phase is not Phase.STOPPED:  # a sample would open the GPU again
            sampling = self._tasks.once("sampling the GPU", self._usage.sample())
            runner.handle(machine.ProbeRequested())
            await asyncio.gather(self.until(probed, deadline), within(min(deadline, 1), [sampling]))
        return sorted(self._usage.clients())

    async def is_idle(self) -> bool:
        """Say whether the group is known to have no clients. Silence is no proof of that."""
        runner, daemon = self._runner, self._daemon

        def can_tell() -> bool:
            state = runner.machine
            heard = state.responsive and state.answered and not state.blocks
            if any(server.limits is None for server in daemon.servers):  # too busy to list any
                heard = heard and self._usage.account.known
            return daemon.has_inherited and not daemon.orphans and (heard or not daemon.pid)

        if self._usage.clients() or not await self.until(can_tell, IDLE_LOOK):
            return False
        probes = runner.probes
        clients = await self.clients(IDLE_LOOK)
        return not clients and can_tell() and (runner.probes > probes or not daemon.pid)

    async def move_if_idle(self) -> bool:
        """Replace an idle daemon that an earlier pod has started, and say whether it was."""
        return await self._replace_if_idle(machine.Cause.MOVED)

    async def _replace_if_idle(self, cause: machine.Cause) -> bool:
        """Replace the daemon if it is known to have no clients, and say whether it was."""
        if is_idle := await self.is_idle():
            self._runner.handle(machine.RestartWanted(False, cause))
        return is_idle

    async def read_xids(self) -> None:
        """Act on the Xids that have come. A stopped group's GPU stays closed."""
        if self._decision.run_daemon and await self.hardware.read_xids():
            self._reconcile()

    async def request(self, request: Request, progress: Progress = lambda line: None) -> str:
        """Carry out an operator's request, and return the answer. A refusal is an AgentError."""
        return await self._operations.answer(request, progress)

    async def close(
        self,
        serve_while: Callable[[], bool] = lambda: False,
        may_delete: Callable[[], Awaitable[bool]] | None = None,
    ) -> bool:
        """End the group: serve its clients while `serve_while` holds, then reap every process.

        The directory is deleted if no client was cut off and `may_delete` agrees. The result is
        False if the compute mode could not be restored.
        """
        while serve_while() and (clients := await self.clients()):
            self._shutdown = Shutdown(serving=True, clients=len(clients))
            self._reconcile()
            await asyncio.sleep(QUICK_LOOK / 2)
        self._shutdown = Shutdown(serving=False, clients=len(self._usage.clients()))
        self._tasks.cancel()
        self._runner.apply(None)  # even if a shortage keeps the policy from being asked
        self._reconcile()
        await self.until(lambda: self._runner.machine.phase is Phase.STOPPED)
        if self._daemon.orphans:
            self._log.error("%s", Orphans(self._daemon.orphans).reason.message)
        restored = True
        try:
            await self._gpu.restore_mode()
        except AgentError as error:
            self._log.error("%s", error)
            restored = False
        self._directory.withdraw()
        self._daemon.close()
        if may_delete and not self._shutdown.clients and await may_delete():
            try:
                self._directory.remove()
            except OSError as error:
                self._log.warning("cannot remove the group's directory: %s", error)
        self._directory.release()
        self.tasks.cancel()
        return restored

    def _probe(self) -> None:
        self._runner.handle(machine.ProbeRequested())

    def _take_setup(self) -> None:
        """Record what the configuration has changed, and keep it for the next agent."""
        directory = self._directory
        if directory.setup:
            self.events.add(incidents.of_change(directory.setup, self.desired.setup))
        directory.setup = None if self.desired.blocker else self.desired.setup
        directory.overrides = directory.overrides.under(self.desired.limits)

    def _warn_of_few_threads(self, desired: Desired, before: Desired | None) -> None:
        why = too_few_sms(desired.limits.thread_percentage, desired.gpu.sms)
        if why and (before is None or before.limits != desired.limits):
            self._log.warning("%s", why)

    def _reconcile(self, heartbeat: bool = False) -> None:
        """Decide, act and publish. If that fails, the gate is closed until a later call works."""
        self._changes.announce()  # waiters run later, and then find the new status
        try:
            self._decide_and_publish(heartbeat)
            self._failure_log.worked()
        except Exception as error:
            self._publisher.close_gate()
            self._failure_log.crashed(error)

    def _decide_and_publish(self, heartbeat: bool) -> None:
        desired = self.desired
        overrides = self._directory.overrides
        self.events.add(map(incidents.of_loss, self._daemon.take_losses()))
        observed = self._observe()
        self._decision = decision = decide(desired, overrides, observed, clock())
        spec = DaemonSpec(decision.limits, desired.settings, desired.blocker, observed.fixed_limits)
        self._runner.apply(spec if decision.run_daemon else None)
        self.status = report(
            desired, overrides, observed, decision, self._daemon, self._usage, self.remarks
        )
        self._publisher.log_state(self.status, self._runner.health, desired.tenants)
        self.status = replace(self.status, event_counts=self.events.save())
        self._publisher.publish(
            self.status, decision.gate, self._runner.machine.answered, heartbeat
        )

    def _observe(self) -> Observed:
        health = self._runner.health
        reading = self._daemon.reading
        is_up = self._runner.machine.phase is Phase.RUNNING and self._daemon.has_socket
        faulted, hung = health.faulted_clients, self._canaries.hung
        lacks_daemon = self._decision.lacks_daemon and not self._runner.machine.answered
        self._usage.update(self.desired, is_up, faulted, hung, lacks_daemon)
        fixed = FixedLimits(driver_version=self.desired.gpu.driver_version)
        if health.refuses_limits:
            self._fixed_limits.keep(fixed)
        no_access = None
        if (access := self.remarks.access) and access.problem:
            no_access = Code.NO_GPU_ACCESS.reason(access.problem, cure=access.cure)
        return Observed(
            machine=self._runner.machine,
            health=health,
            probed=reading.wanted if reading else None,
            has_clients=bool(self._usage.account.clients),
            pipe_holders=self._runner.pipe_holders,
            orphans=self._usage.orphans,
            faulted_pods=[f"{t.namespace}/{t.name}" for t in self._usage.tenants if t.must_restart],
            gpu_problem=self.hardware.state.problem,
            verdict=self._canaries.verdict,
            suspicion=self._canaries.suspicion,
            proof=self._canaries.proof,
            fixed_limits=self._fixed_limits.value == fixed,
            no_access=no_access,
            shortage=self._usage.shortage,
            has_memory_limits=driver_has_memory_limits(self.desired.gpu.driver_version)
            and (reading is None or reading.has_memory_limits),
            exclusive=self._gpu.exclusive,
            mode_problem=self._gpu.mode_problem,
            setup=self.remarks.setup,
            draining=self._operations.drains > 0 or self.remarks.evicts_all,
            shutdown=self._shutdown,
            last=self._decision,
        )

    async def _tend_directory(self) -> None:
        """Repair the directory and publish a heartbeat, whatever daemon and driver do."""
        failures = FailureLog(self._log, "repairing the group's directory")
        while True:
            try:
                self._runner.resume()
                self._runner.stand_down_if_displaced()
                self._directory.repair(self.request)
                self._daemon.save_record()
                self._daemon.cap_files()
                failures.worked()
            except (AgentError, OSError) as error:
                if self._daemon.has_inherited:  # before that, the launch reports it
                    failures.failed(error)
            self._reconcile(heartbeat=True)
            if self._daemon.has_inherited:
                await asyncio.sleep(_until_next_heartbeat())
            else:
                await self.until(lambda: self._daemon.has_inherited, HEARTBEAT_INTERVAL)

    async def _tend_gpu(self) -> None:
        """Sample the GPU and keep its compute mode, or keep it closed for a stopped group."""
        failures = FailureLog(self._log, "closing the GPU")
        while True:
            wanted = self._wanted_of_gpu()
            stopped, exclusive = wanted
            if stopped:
                try:
                    await self._gpu.release()
                except AgentError as error:
                    failures.failed(error)
            else:
                if await self._gpu.tend(exclusive):
                    self._probe()  # a new server can start now
                await self._change_user_mode()
                self._fixed_limits.refresh()
                if self._runner.health.refuses_limits:
                    await self._replace_if_idle(machine.Cause.NEW_LIMITS)
            self._reconcile()
            pause = _until_next_heartbeat()
            await self.until(functools.partial(self._gpu_needs_a_look, wanted), pause)

    async def _tend_xids(self) -> None:
        """Read Xids in a loop of their own, which a slow sample cannot hold up."""
        while True:
            await self.read_xids()
            await asyncio.sleep(_until_next_heartbeat())

    def _gpu_needs_a_look(self, last_wanted: tuple[bool, bool | None]) -> bool:
        stopped, _ = wanted = self._wanted_of_gpu()
        return wanted != last_wanted or (self._usage.has_new_orphans and not stopped)

    def _wanted_of_gpu(self) -> tuple[bool, bool | None]:
        """Return whether to close the GPU, and its mode: None until the group has been ours."""
        ours = self._daemon.has_inherited
        stopped = ours and self._runner.machine.phase is Phase.STOPPED
        return stopped, self._decision.exclusive if ours else None

    def _forget_usage(self) -> None:
        self._usage.forget()
        self._reconcile()

    async def _change_user_mode(self) -> None:
        """Replace an idle daemon that is not in the configured multi-user mode."""
        wrong = False
        with contextlib.suppress(AgentError, OSError):  # the programs are gone, so no restart
            wanted = self.desired.settings.multi_user
            wrong = self._runner.machine.answered and not await self._daemon.is_in_mode(wanted)
        if wrong and await self._replace_if_idle(machine.Cause.RECONFIGURED):
            wrong = False
        pending = "the daemon restarts to change multi-user mode once its clients have left"
        self.remark(pending_mode=pending if wrong else None)


def _until_next_heartbeat() -> float:
    """Return the pause until all periodic work is due. Waking once for all of it saves CPU."""
    margin = 0.1  # so that a timer which fires early causes no second round
    return HEARTBEAT_INTERVAL + margin - (clock() + margin) % HEARTBEAT_INTERVAL
