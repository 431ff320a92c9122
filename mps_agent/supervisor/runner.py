"""Performs the state machine's actions, and feeds back their results."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from mps_agent.linux.clock import clock
from mps_agent.model.codes import Code, Reason
from mps_agent.model.errors import AgentError, is_shortage
from mps_agent.model.gpu import GroupSettings
from mps_agent.model.limits import Limits
from mps_agent.model.status import GroupStatus, Verdict
from mps_agent.mps.log import MAX_NOTES, ClientArrived, ClientQueued, Note, ServerFailed
from mps_agent.mps.protocol import ControlError, FrontEnd, TurnedAway
from mps_agent.rundir.lock import GroupBusy
from mps_agent.service.logs import FailureLog, Log
from mps_agent.service.tasks import Tasks
from mps_agent.supervisor import health, incidents, machine
from mps_agent.supervisor.adapters import Daemon, GroupDirectory
from mps_agent.supervisor.canaries import Canaries
from mps_agent.supervisor.machine import Action, MachineEvent, Phase
from mps_agent.supervisor.policy import TOLERATED_BLOCKS
from mps_agent.supervisor.recorder import EventRecorder

LOCK_POLLS = 80  # four seconds: a deleted pod's agent is killed after two


class DaemonSpec(Struct, frozen=True):
    limits: Limits
    settings: GroupSettings
    blocker: Reason | None
    fixed_limits: bool  # a live server would only log that it refuses them


class DaemonRunner:
    """The runner keeps one daemon as specified, and calls `changed` after each step."""

    def __init__(
        self,
        daemon: Daemon,
        lock: GroupDirectory,
        log: Log,
        tasks: Tasks,
        events: EventRecorder,
        changed: Callable[[], None],
        canaries: Canaries,
        last: GroupStatus | None,
    ) -> None:
        restarts = last.restart_causes if last else {}
        so_far = tuple((cause, restarts[cause]) for cause in machine.Cause if cause in restarts)
        self.machine = machine.Machine(restarts=so_far)
        self.health = health.as_left(last)
        self._canaries = canaries
        self._unfolded: deque[Note] = deque(maxlen=MAX_NOTES)  # read while probes failed
        self.probes = 0
        self.pipe_holders: list[FrontEnd] = []
        self._daemon = daemon
        self._lock = lock
        self._log = log
        self._tasks = tasks
        self._events = events
        self._changed = changed
        self._spec: DaemonSpec | None = None
        self._failure_log = FailureLog(log, "supervising the daemon")
        self._action: Action | None = None  # the one in progress
        self._job: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def apply(self, spec: DaemonSpec | None) -> None:
        """Start, adjust or, with None, stop the daemon. This does not call `changed`."""
        stopped = self.machine.phase is Phase.STOPPED
        if spec is None:
            if not stopped:
                self._step(machine.StopWanted())
            elif not self._daemon.has_inherited and self._lock.held:
                self._step(machine.ReapLeftovers())  # the last agent may have died half-way
        elif stopped or spec != self._spec:
            self._spec = spec
            self._step(machine.StartWanted() if stopped else machine.ProbeRequested())

    def handle(self, event: MachineEvent) -> None:
        self._step(event)
        self._changed()

    def resume(self) -> None:
        """Start again an action or a timer that was lost, as happens when memory runs out."""
        wake_at = self.machine.wake_at
        if self._action and (self._job is None or self._job.done()):
            self._job = self._tasks.spawn(self._perform(self._action, None))
        elif wake_at is not None and wake_at < clock() - 1:
            self._step(machine.Timer())

    def stand_down_if_displaced(self) -> None:
        """Leave the processes alone if another agent took the group while our lock was deleted."""
        if self._lock.lost:
            self._log.error("another mps-agent has taken this group over; standing down")
            self._daemon.abandon()
            self._lock.withdraw()

    def _wake(self) -> None:
        self._step(machine.Timer())
        if self._action is not Action.PROBE:  # the start of a probe changes no status
            self._changed()

    def _step(self, event: MachineEvent) -> None:
        before = self.machine
        self.machine, action = machine.step(before, event, clock())
        self._action = action or self._action
        if self.machine.restarts != before.restarts:
            self._events.record(self.machine.reason.code, self.machine.reason.message)
        if self.machine.wake_at != before.wake_at:
            if self._timer:
                self._timer.cancel()
            if self.machine.wake_at is not None:
                loop = asyncio.get_running_loop()
                self._timer = loop.call_at(self.machine.wake_at, self._wake)
        if action:
            self._job = self._tasks.spawn(self._perform(action, self._job))

    async def _perform(self, action: Action, previous: "asyncio.Task[None] | None") -> None:
        if previous and previous.cancel():
            await asyncio.wait([previous])  # it may have a front end to kill
        try:
            event = await self._carry_out(action)
            self._failure_log.worked()
        except Exception as error:  # the machine must go on, and tries again with back-off
            self._failure_log.crashed(error)
            why = Code.INTERNAL_ERROR.reason(repr(error))
            if is_shortage(error):
                why = Code.OUT_OF_RESOURCES.reason(repr(error))
            failed = {Action.LAUNCH: machine.LaunchFailed(why), Action.PROBE: machine.Blocked(why)}
            event = failed.get(action, machine.Ended())
        if self._job is asyncio.current_task():
            self._job = self._action = None
            if action is Action.PROBE:
                self.probes += 1
            self.handle(event)

    async def _carry_out(self, action: Action) -> MachineEvent:
        self.stand_down_if_displaced()
        if self._spec and action is Action.LAUNCH:
            return await self._launch(self._spec)
        if self._spec and action is Action.PROBE:
            return await self._probe(self._spec)
        with contextlib.suppress(OSError, MemoryError):  # nothing may stand before the kill
            self._read_log_without_probe()
        self.health = health.Health(failure=self.health.failure)
        self._canaries.forget()
        self._unfolded.clear()
        if action is Action.RETIRE:
            await self._daemon.retire()
            return machine.Ended()
        try:
            if self._lock.held:
                self._daemon.inherit(self._lock.held_since)
        finally:
            await self._daemon.reap()
        if self._lock.held:
            self._daemon.tidy()
        return machine.Ended()

    async def _launch(self, spec: DaemonSpec) -> MachineEvent:
        try:
            await self._take_lock()
        except AgentError as error:
            return machine.LaunchFailed(error.reason(Code.DIRECTORY_UNUSABLE))
        try:
            self._daemon.inherit(self._lock.held_since)
            if not self._daemon.pid:  # so that no dead daemon's clients are laid on the new one
                self._read_log_without_probe()
                self._unfolded.clear()
            if spec.blocker:
                return machine.LaunchFailed(spec.blocker)
            if await self._daemon.start(spec.limits, spec.settings.multi_user):
                self._log.info("adopted daemon %d from an earlier agent", self._daemon.pid)
                self._canaries.note_adoption()
        except AgentError as error:
            return machine.LaunchFailed(error.reason(Code.LAUNCH_FAILED))
        except OSError as error:
            code = Code.OUT_OF_RESOURCES if is_shortage(error) else Code.LAUNCH_FAILED
            return machine.LaunchFailed(code.reason(error))
        self._daemon.on_death(self._died)
        return machine.Launched()

    def _died(self, how: str, last_words: str) -> None:
        if last_words and not self.machine.answered:
            how = f"{how}: {last_words}"
        self.handle(machine.Died(how))

    async def _take_lock(self) -> None:
        for _ in range(LOCK_POLLS):
            with contextlib.suppress(GroupBusy):
                self._lock.take()
                return
            await asyncio.sleep(0.05)
        self._lock.take()

    async def _probe(self, spec: DaemonSpec) -> MachineEvent:
        daemon = self._daemon
        if not daemon.has_socket:
            return machine.Unreachable()
        try:
            priority = spec.settings.client_priority
            reading = await daemon.probe(spec.limits, priority, not spec.fixed_limits)
        except ControlError as error:
            self._read_log_without_probe()
            held = error.code is Code.CONTROL_PIPE_HELD and self.machine.blocks >= TOLERATED_BLOCKS
            self.pipe_holders = await daemon.other_front_ends() if held else []
            kind = machine.Blocked if isinstance(error, TurnedAway) else machine.Missed
            return kind(error.reason())
        for drift in reading.repaired:
            self._events.record(Code.LIMIT_REPAIRED, f"{drift}; set back to {reading.wanted}")

        now = clock()
        notes = [*self._unfolded, *daemon.notes()]
        self._unfolded.clear()
        pids = [server.pid for server in reading.servers] + [q.pid for q in self.health.queued]
        pids += [note.pid for note in notes if isinstance(note, ClientQueued)]
        uids = {pid: uid for pid in pids if (uid := daemon.uid_of(pid)) is not None}
        before = self.health
        self.health = health.observe(before, reading, notes, uids, now)
        self._record(notes, before)
        if reading.cannot_fork:
            return machine.CannotFork()

        replacing = False
        if spec.settings.wedge_recovery:
            replacing = await self._canaries.after_probe(self.health, notes)
        else:
            self._canaries.turn_off()
        expects_server = spec.settings.start_server
        asked = await self._start_server(expects_server, now)
        waiting = (expects_server and not self.health.has_served) or self.health.unready
        settling = asked or replacing or (waiting and not health.problem(self.health, now))
        return machine.Answered(settled=not settling and spec is self._spec)

    def _read_log_without_probe(self) -> None:
        notes = self._daemon.notes()
        self._record(notes, self.health)
        for note in notes:
            if isinstance(note, ServerFailed):
                self.health = replace(self.health, failure=note)
            elif isinstance(note, ClientArrived | ClientQueued):
                self._unfolded.append(note)

    def _record(self, notes: Sequence[Note], before: health.Health) -> None:
        self._events.add(incidents.of_servers(notes, before, self.health))

    async def _start_server(self, expected: bool, now: float) -> bool:
        """Start a server if one is due, and return whether it was.

        An orphaned server may hold the GPU exclusively, so none is expected beside it. But after a
        failure no client is let in to try, so only the agent can find out that servers work again.
        """
        has_failed = self.health.failure or self._canaries.proof.verdict == Verdict.IGNORED
        is_needed = has_failed or (expected and not self._daemon.orphans)
        if not (is_needed and health.wants_server(self.health, now)):
            return False
        with contextlib.suppress(ControlError):  # the next probe tells
            await self._daemon.start_server()
            self.health = health.attempted(self.health, now)
        return True
