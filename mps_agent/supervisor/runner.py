"""The thin loop around the state machine: it performs actions, and turns results into events."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable

from mps_agent.linux import procfs
from mps_agent.linux.logs import Log
from mps_agent.model.errors import AgentError
from mps_agent.mps.control import ControlError, TurnedAway
from mps_agent.mps.daemon import Daemon
from mps_agent.mps.log import ClientQueued
from mps_agent.rundir.lock import GroupBusy, GroupLock
from mps_agent.supervisor import health, machine
from mps_agent.supervisor.desired import Backend, GroupSpec
from mps_agent.supervisor.machine import Action, Event

LOCK_POLLS = 80  # four seconds: a deleted pod's agent is killed after two


class DaemonRunner:
    def __init__(
        self,
        spec: GroupSpec,
        driver: Backend,
        claim: GroupLock,
        log: Log,
        changed: Callable[[], None],
    ) -> None:
        self.spec = spec
        self.daemon = Daemon(spec.paths, spec.gpu, driver.find_programs)
        self.machine = machine.Machine()
        self.health = health.Health()
        self.probes = 0
        self.probe_seconds: float | None = None
        self._claim, self._log, self._changed = claim, log, changed
        self._job: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def handle(self, event: Event) -> None:
        before = self.machine
        self.machine, action = machine.step(before, event, time.monotonic())
        if self.machine.wake_at != before.wake_at:
            if self._timer:
                self._timer.cancel()
            if self.machine.wake_at is not None:
                loop = asyncio.get_running_loop()
                self._timer = loop.call_at(self.machine.wake_at, self.handle, machine.Timer())
        if action:
            self._job = asyncio.create_task(self._perform(action, self._job))
        self._changed()

    async def _perform(self, action: Action, previous: "asyncio.Task[None] | None") -> None:
        if previous and previous.cancel():
            await asyncio.wait([previous])  # it may have a front end to kill
        try:
            event = await self._carry_out(action)
        except Exception as error:  # our death would take the pod's server with it
            self._log.exception("internal error")
            why = f"internal error: {error!r}"
            failed = {Action.LAUNCH: machine.LaunchFailed(why), Action.PROBE: machine.Blocked(why)}
            event = failed.get(action, machine.Ended())
        if self._job is asyncio.current_task():
            self._job = None
            self.probes += action is Action.PROBE
            self.handle(event)

    async def _carry_out(self, action: Action) -> Event:
        if action is Action.LAUNCH:
            return await self._launch()
        if action is Action.PROBE:
            return await self._probe()
        self.health = health.Health()
        if action is Action.RETIRE:
            await self.daemon.retire()
        else:
            if self._claim.held:
                self.daemon.inherit(self._claim.held_since)
            await self.daemon.reap()
            if self._claim.held:
                self.daemon.tidy()
        return machine.Ended()

    async def _launch(self) -> Event:
        try:
            await self.take_group()
            self.daemon.inherit(self._claim.held_since)
            if self.spec.blocker:
                return machine.LaunchFailed(self.spec.blocker)
            process, adopted = await self.daemon.start(
                self.spec.limits, self.spec.options.multi_user
            )
        except AgentError as error:
            return machine.LaunchFailed(str(error))
        except OSError as error:
            return machine.LaunchFailed(f"cannot start the daemon: {error}")
        if adopted:
            self._log.info("adopted daemon %d from an earlier agent", process.pid)

        def died(ended: "asyncio.Future[str]") -> None:
            if self.daemon.family.daemon is process:
                self.daemon.log.notes()
                last_words = "" if self.machine.answered else self.daemon.log.last_line
                self.handle(machine.Died(ended.result() + (last_words and f": {last_words}")))

        process.ended.add_done_callback(died)
        return machine.Launched()

    async def take_group(self) -> None:
        for _ in range(LOCK_POLLS):
            with contextlib.suppress(GroupBusy):
                self._claim.take()
                return
            await asyncio.sleep(0.05)
        self._claim.take()

    async def _probe(self) -> Event:
        if not self.daemon.has_socket:
            return machine.Unreachable()
        began, spec = time.monotonic(), self.spec
        try:
            reading = await self.daemon.probe(spec.limits, spec.options.client_priority)
        except ControlError as error:
            self.daemon.log.notes()  # keeps the log capped
            kind = machine.Blocked if isinstance(error, TurnedAway) else machine.Missed
            return kind(str(error))
        for drift in reading.repaired:
            self._log.warning("%s; set back to %s", drift, reading.wanted)

        now, notes = time.monotonic(), self.daemon.log.notes()
        self.probe_seconds = round(now - began, 4)
        pids = [server.pid for server in reading.servers] + [q.pid for q in self.health.queued]
        pids += [note.pid for note in notes if isinstance(note, ClientQueued)]
        uids = {pid: uid for pid in pids if (uid := procfs.uid_of(pid)) is not None}
        self.health = health.observe(self.health, reading, notes, uids, now)

        asked = await self._start_server(now)
        waiting = (self.expects_server and not self.health.has_served) or self.health.unready
        settling = asked or (waiting and not health.problem(self.health, now))
        return machine.Answered(settled=not settling and spec is self.spec)

    @property
    def expects_server(self) -> bool:
        return self.spec.options.start_server

    async def _start_server(self, now: float) -> bool:
        """Not beside an orphan, which may hold the GPU exclusively."""
        due = self.expects_server and health.wants_server(self.health, now)
        if not due or self.daemon.family.orphans:
            return False
        with contextlib.suppress(ControlError):  # the next probe tells
            await self.daemon.ask(f"start_server -uid {os.geteuid()}")
            self.health = health.attempted(self.health, now)
        return True
