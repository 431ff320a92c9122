"""A daemon's life is one function, `(state, event, now) -> (state, action)`, without I/O.

    STOPPED -> LAUNCHING -> RUNNING -> RETIRING -> (WAITING) -> LAUNCHING -> ...
       ^----------- REAPING <--- StopWanted, in any phase

Each action ends in exactly one event, and a new action cancels the one in progress.
"""

from enum import Enum, StrEnum, auto

from msgspec import Struct
from msgspec.structs import replace

from mps_agent.model.codes import Code, Reason

PROBE_INTERVAL = 2.0
SETTLING_INTERVAL = 0.1  # while a server starts or limits change
RETRY_INTERVAL = 0.25  # after a probe that got no answer
MAX_MISSES = 2
STABLE_AFTER = 1.0  # a daemon that answered and lived this long was not crash-looping
FREE_RETRIES = 3
FIRST_BACKOFF = 0.1
MAX_BACKOFF = 5.0


class Phase(Enum):
    STOPPED = auto()
    LAUNCHING = auto()
    RUNNING = auto()
    RETIRING = auto()
    WAITING = auto()
    REAPING = auto()


class Cause(StrEnum):
    """The causes of a restart, as status and metrics count them."""

    DIED = "died"
    HUNG = "hung"
    UNREACHABLE = "unreachable"
    CANNOT_FORK = "cannot_fork"
    REQUESTED = "requested"
    RECONFIGURED = "reconfigured"
    MOVED = "moved"
    NEW_LIMITS = "new_limits"


_PLANNED = {
    Cause.REQUESTED: Code.RESTART_REQUESTED,
    Cause.RECONFIGURED: Code.RECONFIGURED,
    Cause.MOVED: Code.DAEMON_MOVED,
    Cause.NEW_LIMITS: Code.LIMITS_RENEWED,
}


class Action(Enum):
    """The machine asks for one action at a time, which ends in one of the events beside it."""

    LAUNCH = auto()  # -> Launched, LaunchFailed
    PROBE = auto()  # -> Answered, CannotFork, Blocked, Missed, Unreachable
    RETIRE = auto()  # -> Ended. The daemon only: its servers keep their clients.
    REAP = auto()  # -> Ended. Every process.


class MachineEvent(Struct, frozen=True):
    """Something that the machine must react to."""


class StartWanted(MachineEvent, frozen=True):
    """A daemon is wanted."""


class StopWanted(MachineEvent, frozen=True):
    """No process of the group is wanted any more."""


class ReapLeftovers(MachineEvent, frozen=True):
    """What an earlier agent left running must end, and no daemon is wanted."""


class RestartWanted(MachineEvent, frozen=True):
    """The daemon must be replaced, with its servers if `cut_off_clients`."""

    cut_off_clients: bool
    cause: Cause = Cause.REQUESTED


class Timer(MachineEvent, frozen=True):
    """`wake_at` has come."""


class ProbeRequested(MachineEvent, frozen=True):
    """Someone wants a fresh probe."""


class Launched(MachineEvent, frozen=True):
    """A daemon runs, whether new or adopted."""


class LaunchFailed(MachineEvent, frozen=True):
    why: Reason


class Answered(MachineEvent, frozen=True):
    """The daemon answered a probe. Unless it is `settled`, the next one comes soon."""

    settled: bool


class CannotFork(MachineEvent, frozen=True):
    """The daemon answered, but will never start a server again."""


class Blocked(MachineEvent, frozen=True):
    """The probe did not reach the daemon, through no fault of the daemon's."""

    why: Reason


class Missed(MachineEvent, frozen=True):
    """The daemon did not answer a probe."""

    why: Reason


class Unreachable(MachineEvent, frozen=True):
    """The socket that clients use is gone."""


class Died(MachineEvent, frozen=True):
    how: str


class Ended(MachineEvent, frozen=True):
    """The processes that were to be retired or reaped are gone."""


class Machine(Struct, frozen=True):
    """The state: the phase, when to wake, and what the daemons have done so far."""

    phase: Phase = Phase.STOPPED
    wake_at: float | None = None
    reason: Reason = Reason()
    # About the present daemon:
    launched_at: float = 0.0
    answered: bool = False
    misses: int = 0
    blocks: int = 0
    # About its predecessors:
    failures: int = 0  # in a row
    failing: bool = False  # the last attempt never got as far as an answer
    restarts: tuple[tuple[Cause, int], ...] = ()

    @property
    def responsive(self) -> bool:
        """Whether a daemon runs, and has missed no probe since its last answer."""
        return self.phase is Phase.RUNNING and not self.misses


Transition = tuple[Machine, Action | None]


def step(m: Machine, event: MachineEvent, now: float) -> Transition:
    match m.phase, event:
        case Phase.STOPPED, StartWanted():
            return Machine(Phase.LAUNCHING, restarts=m.restarts), Action.LAUNCH
        case Phase.STOPPED, ReapLeftovers():
            return Machine(Phase.REAPING, restarts=m.restarts), Action.REAP
        case Phase.REAPING, Ended():
            return Machine(restarts=m.restarts), None
        case Phase.STOPPED | Phase.REAPING, _:
            return m, None
        case _, StopWanted():
            return Machine(Phase.REAPING, restarts=m.restarts), Action.REAP
        case Phase.RETIRING, RestartWanted(False):
            return m, None  # a new action would cancel a forced restart half-way
        case _, RestartWanted(cut_off_clients, cause):
            m = _retiring(m, cause, _PLANNED[cause].reason())
            return replace(m, failures=0), Action.REAP if cut_off_clients else Action.RETIRE

        case Phase.LAUNCHING, Launched():
            return replace(m, phase=Phase.RUNNING, launched_at=now), Action.PROBE
        case Phase.LAUNCHING, LaunchFailed(why):
            return _try_again(replace(m, reason=why, failures=m.failures + 1, failing=True), now)

        case Phase.RUNNING, ProbeRequested() if m.misses:
            return m, None  # the pause before the retry is part of the time that a slow daemon gets
        case Phase.RUNNING, Timer() | ProbeRequested() if m.wake_at is not None:
            return replace(m, wake_at=None), Action.PROBE
        case Phase.RUNNING, Answered(settled):
            m = replace(m, answered=True, failing=False, misses=0, blocks=0, reason=Reason())
            return _probe_in(m, PROBE_INTERVAL if settled else SETTLING_INTERVAL, now)
        case Phase.RUNNING, CannotFork() if now - m.launched_at < MAX_BACKOFF:
            # The back-off is spent with this daemon, since without one clients run unlimited.
            return step(m, Answered(settled=True), now)
        case Phase.RUNNING, CannotFork():
            m = replace(m, answered=True)
            return _lost(m, Cause.CANNOT_FORK, Code.DAEMON_CANNOT_FORK.reason(), now)
        case Phase.RUNNING, Blocked(why):
            m = replace(m, misses=0, blocks=m.blocks + 1, reason=why)
            return _probe_in(m, min(RETRY_INTERVAL * m.blocks, PROBE_INTERVAL / 2), now)
        case Phase.RUNNING, Missed(why) if m.misses + 1 < MAX_MISSES:
            return _probe_in(replace(m, misses=m.misses + 1, reason=why), RETRY_INTERVAL, now)
        case Phase.RUNNING, Missed():
            return _lost(m, Cause.HUNG, Code.DAEMON_HUNG.reason(MAX_MISSES), now)
        case Phase.RUNNING, Unreachable():
            return _lost(m, Cause.UNREACHABLE, Code.SOCKET_GONE.reason(), now)
        case Phase.RUNNING, Died(how):
            return _lost(m, Cause.DIED, Code.DAEMON_DIED.reason(how), now)

        case Phase.RETIRING, Ended():
            return _try_again(m, now)
        case Phase.WAITING, Timer():
            return replace(m, phase=Phase.LAUNCHING, wake_at=None), Action.LAUNCH
    return m, None


def backoff(failures: int) -> float:
    """Return the pause before a launch. None comes at first: clients are unlimited meanwhile."""
    if failures <= FREE_RETRIES:
        return 0.0
    return min(MAX_BACKOFF, FIRST_BACKOFF * 2.0 ** min(failures - FREE_RETRIES - 1, 16))


def _probe_in(m: Machine, seconds: float, now: float) -> Transition:
    return replace(m, wake_at=now + seconds), None


def _lost(m: Machine, cause: Cause, why: Reason, now: float) -> Transition:
    stable = m.answered and now - m.launched_at >= STABLE_AFTER
    failures = 1 if stable else m.failures + 1
    # One early death may be chance; a second in a row is an outage.
    failing = not m.answered and failures > 1
    return replace(_retiring(m, cause, why), failures=failures, failing=failing), Action.RETIRE


def _retiring(m: Machine, cause: Cause, why: Reason) -> Machine:
    restarts = dict(m.restarts)
    restarts[cause] = restarts.get(cause, 0) + 1
    return Machine(Phase.RETIRING, reason=why, failing=m.failing, restarts=tuple(restarts.items()))


def _try_again(m: Machine, now: float) -> Transition:
    if delay := backoff(m.failures):
        return replace(m, phase=Phase.WAITING, wake_at=now + delay), None
    return replace(m, phase=Phase.LAUNCHING), Action.LAUNCH
