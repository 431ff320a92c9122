"""Follows a group's GPU: its health, who uses it, its compute mode, and closing it for a reset."""

import asyncio
from collections.abc import Collection, Hashable

from msgspec.structs import replace

from mps_agent.linux.clock import clock
from mps_agent.model.codes import Code, Reason
from mps_agent.model.errors import AgentError
from mps_agent.model.gpu import Usage
from mps_agent.model.status import GroupStatus, TenantStatus, Violation
from mps_agent.nvml.device import DEADLINE, Sample
from mps_agent.rundir.marks import ResetDue
from mps_agent.service.deadlines import within
from mps_agent.service.logs import Log
from mps_agent.service.tasks import all_tasks
from mps_agent.supervisor import guarantee, hardware, incidents
from mps_agent.supervisor.accounting import Account, account, tenant_status
from mps_agent.supervisor.adapters import Daemon, Device, Mark
from mps_agent.supervisor.desired import Desired
from mps_agent.supervisor.hardware import Hardware
from mps_agent.supervisor.policy import Orphans
from mps_agent.supervisor.recorder import EventRecorder
from mps_agent.supervisor.violations import LimitsAtConnect, violations, without_daemon


class HardwareWatch:
    def __init__(
        self, device: Device, mark: Mark[ResetDue], events: EventRecorder, before: Hardware | None
    ) -> None:
        self._mark = mark
        self._device = device
        self._events = events
        self.state = before or Hardware(reset_due=mark.value)
        mark.keep(self.state.reset_due)  # a full disk may lack it
        self.turn = asyncio.Lock()  # reading Xids opens the GPU, so it must not overlap a release

    async def read_xids(self) -> bool:
        """Fold in new Xids, and those that the card's other groups have seen. Say if any came."""
        async with self.turn:
            xids = await self._device.xids()
        self._events.add(hardware.xid_events(xids))
        before = self.state
        self._become(hardware.observe_xids(self._with_mark(), xids, clock()))
        return bool(xids) or self.state != before

    def note_sample(self, sample: Sample) -> None:
        self._become(hardware.observe(self._with_mark(), sample, clock()))
        failure = hardware.nvml_failure(self.state, sample, clock())
        self._events.follow("nvml", {failure.code: failure} if failure else {})

    def note_release(self) -> None:
        """Note that NVML is no longer asked, which is no failure of NVML's."""
        self.state = replace(self.state, failing_since=None)

    def note_reset(self) -> None:
        """Take an operator's word that the GPU has been reset."""
        self._mark.refresh()
        self._become(Hardware())

    def _with_mark(self) -> Hardware:
        return replace(self.state, reset_due=self._mark.refresh())

    def _become(self, state: Hardware) -> None:
        self.state = state
        self._mark.keep(state.reset_due)


class UsageTracker:
    """The tracker keeps a group's account and violations, recomputed only on a change."""

    def __init__(
        self,
        daemon: Daemon,
        device: Device,
        log: Log,
        events: EventRecorder,
        hardware: HardwareWatch,
        last: GroupStatus | None,
    ) -> None:
        self._daemon = daemon
        self._device = device
        self._log = log
        self._events = events
        if last:
            events.ongoing["violations"] = set(map(_key, last.violations))
            events.note_owners(last.clients)
        self._at_connect = LimitsAtConnect(last.violations if last else ())
        self._inputs: object = None
        self._sampled_orphans: set[int] = set()
        self._signalled = False
        self.last = Sample()
        self._hardware = hardware
        self._hung: frozenset[int] = frozenset()
        self.account = Account()
        self.tenants: list[TenantStatus] = []
        self.violations: list[Violation] = []
        self.shortage: guarantee.Shortage | None = None

    def clients(self) -> set[int]:
        """Return everyone who may be a client, by any account: a doubt must not cut anyone off."""
        return self._clients(self._device.exited(self.last))

    def _clients(self, exited: set[int]) -> set[int]:
        sampled = (self.last.usage or Usage()).mps_clients.keys() - exited
        return (sampled | self._daemon.clients | self._daemon.stranded) - self._daemon.cut_off

    def holders(self, clients: Collection[int]) -> frozenset[int]:
        """Return those of a server's clients that hold GPU memory, or for all we know may."""
        usage = self.last.usage
        if usage is None:
            return frozenset(clients)
        # A client in another PID namespace is pid 0, and cannot be found in NVML's lists.
        memory = usage.others | usage.mps_clients
        held = {pid for pid in clients if memory.get(pid, 0) != 0 or not pid}
        unlisted = usage.mps_clients.keys() - clients
        if unlisted and not self._daemon.orphans:  # or they may be an orphan's
            held |= unlisted - self._device.exited(self.last) - self._daemon.cut_off
        return frozenset(held)

    @property
    def has_new_orphans(self) -> bool:
        return not self._sampled_orphans.issuperset(self._daemon.orphans)

    @property
    def orphans(self) -> Orphans | None:
        """The orphaned servers that were still there after a sample."""
        kept = [pid for pid in self._daemon.orphans if pid in self._sampled_orphans]
        if not kept:
            return None
        return Orphans(kept, self._orphans_clients(), self.last.usage is None, self._signalled)

    async def sample(self) -> None:
        daemon = self._daemon
        also = daemon.clients | daemon.cut_off | self._hung
        sample = await self._device.sample(also, self.last, self._hardware.state.had_an_xid)
        if sample.usage and (canaries := daemon.canaries):
            sample = replace(sample, usage=sample.usage.without(canaries))
        self.last = sample
        self._hardware.note_sample(sample)
        self._at_connect.note_sample(self.last, sorted(self.clients()), clock())

    async def sample_and_end_idle_orphans(self) -> bool:
        """End the orphaned servers if a sample shows no client for them, and say if it did."""
        orphans = self._daemon.orphans  # before sampling, so that the sample is newer than they are
        await self.sample()
        unchanged = bool(orphans) and orphans == self._daemon.orphans
        idle = unchanged and self.last.usage is not None and not self._orphans_clients()
        if idle:
            await self._daemon.end_orphans()
            for pid in sorted(set(orphans) - set(self._daemon.orphans)):
                self._log.info("ended server %d, which had no daemon and no client", pid)
        self._sampled_orphans = set(orphans)
        self._signalled = idle
        return idle

    def forget(self) -> None:
        """Mark the GPU's use as unknown, until the next sample."""
        self.last = Sample()

    def update(
        self,
        desired: Desired,
        is_up: bool,
        faulted: Collection[int],
        hung: frozenset[int],
        lacks_daemon: bool,
    ) -> None:
        """Bring the account up to date. `is_up` says whether a new process would find a daemon."""
        reading = self._daemon.reading if is_up else None
        in_force = reading.in_force if reading else None
        self._at_connect.note_daemon(is_up, in_force, self._daemon.verified_at, clock())
        sample = self.last
        exited = self._device.exited(sample)
        self._hung = hung
        clients = self._clients(exited) - hung
        servers = self._our_servers() | exited  # one that we have just ended may be among them
        cut_off = self._daemon.cut_off | hung
        inputs = sample.usage, sample.processes, clients, servers, desired.tenancy, faulted, cut_off
        inputs_with_history = (
            inputs,
            sample.bookings,
            desired.booking_rules,
            hung,
            lacks_daemon,
            self._at_connect.granted,
            self._at_connect.missed_the_daemon,
        )
        if inputs_with_history == self._inputs:
            return
        self._inputs = inputs_with_history
        self.account = account(sample, clients, servers, desired.tenants, cut_off)
        known = self.account.known
        excesses, self.shortage = guarantee.judge(self.account, desired)
        self.violations = found = [
            *excesses,
            *violations(self.account, sample, self._at_connect, desired, faulted, hung),
            *(without_daemon(desired.tenants) if lacks_daemon else ()),
        ]
        self.tenants = [tenant_status(each, known, faulted, found) for each in self.account.tenants]
        self._events.note_owners([*self.account.clients, *self.account.cut_off])
        self._record_new_violations(known and (not desired.tenancy or desired.tenancy.known))

    def _record_new_violations(self, complete: bool) -> None:
        """Unless GPU use and tenants are known, one may only seem to be over or to have no pod."""
        present = {
            _key(each): incidents.of_violation(each)
            for each in reversed(self.violations)  # a pod's first of each kind is the worst
            if complete or each.pod
        }
        self._events.follow("violations", dict(reversed(present.items())), complete)

    def _orphans_clients(self) -> set[int]:
        return self.clients() - self._daemon.clients

    def _our_servers(self) -> set[int]:
        """Return our servers. One that is newer than the last probe is known by its session."""
        daemon = self._daemon
        processes = self.last.processes
        ours = {pid for pid, info in processes.items() if daemon.pid and info.session == daemon.pid}
        return ours | {server.pid for server in daemon.servers} | set(daemon.orphans)


def _key(violation: Violation) -> Hashable:
    is_harmful = violation.harm_rank is not None
    return violation.kind, violation.pod_uid or tuple(violation.pids), is_harmful


RESTORE_DEADLINE = 7.0  # with the reaping, within the systemd unit's 10 s
SLOW_AFTER = 0.4  # with the reaping, within the 2 s of a pod that is deleted without grace
_LEFT_EXCLUSIVE = "the GPU stays in exclusive compute mode until the next agent or `mps-agent reap`"


class GpuControl:
    """Orders a group's calls to its GPU, so that no sample opens a closed one."""

    def __init__(
        self, device: Device, usage: UsageTracker, hardware: HardwareWatch, log: Log
    ) -> None:
        self._hardware = hardware
        self._device = device
        self._usage = usage
        self._log = log
        self._turn = asyncio.Lock()
        self.exclusive: bool | None = None  # the compute mode that was last tried
        self.mode_problem: Reason | None = None
        self.released = False

    async def tend(self, exclusive: bool | None) -> bool:
        """Sample the GPU and set its mode, unless that is None. Say if orphans were ended."""
        async with self._turn:
            self.released = False
            ended, _ = await asyncio.gather(
                self._usage.sample_and_end_idle_orphans(), self._set_mode(exclusive, DEADLINE)
            )
        return ended

    async def restore_mode(self) -> None:
        """Put the compute mode back as it was before the agent. Raises AgentError."""
        restoring = all_tasks.spawn(self._set_mode(False, RESTORE_DEADLINE))
        try:
            if not await within(SLOW_AFTER, [restoring]):  # said now, since SIGKILL may come first
                self._log.error("NVML is slow; if the agent is killed now, %s", _LEFT_EXCLUSIVE)
            if not await within(RESTORE_DEADLINE - SLOW_AFTER, [restoring]):
                self.mode_problem = Code.COMPUTE_MODE_FAILED.reason("NVML does not answer")
        finally:
            restoring.cancel()
        if self.mode_problem:
            raise AgentError(
                f"{self.mode_problem.message}, so {_LEFT_EXCLUSIVE}", self.mode_problem.cure
            )

    async def release(self) -> None:
        """Leave nothing of the agent's on the GPU. Raises AgentError."""
        async with self._turn, self._hardware.turn:
            if not self.released:
                self._usage.forget()
                self._hardware.note_release()
                try:
                    await self.restore_mode()
                finally:
                    await self._device.release()
                self.released = True

    async def _set_mode(self, exclusive: bool | None, deadline: float) -> None:
        if exclusive is None:
            return
        try:
            await self._device.set_exclusive(exclusive, deadline)
            self.mode_problem = None
        except AgentError as error:
            self.mode_problem = error.reason(Code.COMPUTE_MODE_FAILED)
        self.exclusive = exclusive
