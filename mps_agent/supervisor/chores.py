"""What must go on whatever the daemon does: heartbeat, repairs, sampling, orphans, compute mode."""

import asyncio
import time
from collections.abc import Callable

from mps_agent.linux.logs import FailureLog, Log
from mps_agent.linux.waiting import Changes, SingleFlight
from mps_agent.model.errors import AgentError
from mps_agent.model.status import HEARTBEAT_INTERVAL
from mps_agent.nvml.compute_mode import ComputeMode
from mps_agent.nvml.device import SAMPLE_DEADLINE
from mps_agent.rundir.lock import GroupLock
from mps_agent.rundir.overrides import OverridesFile
from mps_agent.supervisor import machine
from mps_agent.supervisor.admin import AdminServer
from mps_agent.supervisor.policy import Orphans
from mps_agent.supervisor.runner import DaemonRunner
from mps_agent.supervisor.usage import UsageTracker


class Chores:
    def __init__(
        self,
        loop: DaemonRunner,
        ledger: UsageTracker,
        claim: GroupLock,
        admin: AdminServer,
        mode: ComputeMode,
        book: OverridesFile,
        log: Log,
    ) -> None:
        self._book = book
        self._loop, self._ledger, self._claim, self._admin = loop, ledger, claim, admin
        self._mode, self._mode_errand, self._log = mode, SingleFlight(), log
        self._repairs = FailureLog(log, "repairing the group's directory")
        self._claimed = False
        self._judged: set[int] = set()  # orphans that have been looked at and kept
        self.exclusive = loop.spec.options.exclusive  # wanted just now
        self.mode_applied: bool | None = None  # what was last tried
        self.mode_problem: str | None = None

    @property
    def orphans(self) -> Orphans | None:
        kept = [pid for pid in self._loop.daemon.family.orphans if pid in self._judged]
        return Orphans(kept, self._stranded(), self._ledger.last.usage is None) if kept else None

    async def run(self, changes: Changes, beat: Callable[[], None]) -> None:
        while True:
            began = time.monotonic()
            try:
                await self._repair()
                if self._loop.machine.phase is not machine.Phase.STOPPED:
                    await asyncio.gather(self._sample(), self._keep_mode())
                beat()
            except Exception:
                self._log.exception("internal error")
                await asyncio.sleep(HEARTBEAT_INTERVAL)
            pause = max(0.1, began + HEARTBEAT_INTERVAL - time.monotonic())
            await changes.until(self._something_new, pause)

    async def apply_mode(self, exclusive: bool, deadline: float = SAMPLE_DEADLINE) -> None:
        try:
            if exclusive or self._mode.needs_restoring():
                change = self._mode.make_exclusive if exclusive else self._mode.restore
                await self._mode_errand.run(deadline, change)
            self.mode_problem = None
        except TimeoutError:
            self.mode_problem = "NVML does not answer about the compute mode"
        except AgentError as error:
            self.mode_problem = str(error)

    def _something_new(self) -> bool:
        if self._loop.machine.phase is machine.Phase.STOPPED:
            return False
        if not self._claimed:
            return self._claim.held
        unjudged = set(self._loop.daemon.family.orphans) - self._judged
        return bool(unjudged) or self.mode_applied != self.exclusive

    async def _repair(self) -> None:
        self._claimed = self._claimed or self._claim.held
        if not self._claimed:
            return  # the first claim is the launch's to make, and to report on
        try:
            self._claim.take()
            await self._admin.listen()
            self._book.save()
        except (AgentError, OSError) as error:
            self._repairs.failed(error)
        else:
            self._repairs.worked()
        if self._claim.held:
            self._loop.daemon.inherit(self._claim.held_since)
            self._loop.daemon.family.save()

    async def _keep_mode(self) -> None:
        wanted = self.exclusive
        if self._claimed:
            await self.apply_mode(wanted and not self._loop.spec.blocker)
            self.mode_applied = wanted

    async def _sample(self) -> None:
        family = self._loop.daemon.family
        orphans = family.orphans  # before sampling, so that the sample is newer than they are
        sample = await self._ledger.sample()
        if orphans and orphans == family.orphans and sample.usage and not self._stranded():
            await family.end_orphans()
            for pid in set(orphans) - set(family.orphans):
                self._log.info("ended server %d, which had no daemon and no client", pid)
            self._loop.handle(machine.ProbeRequested())
        self._judged = set(orphans)

    def _stranded(self) -> set[int]:
        """The clients that the present daemon does not account for."""
        return self._ledger.clients() - self._loop.daemon.clients
