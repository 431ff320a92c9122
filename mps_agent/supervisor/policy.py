"""The policy decides a group's limits, compute mode, state and reason, and whether it takes work.

It does no I/O.
"""

from collections.abc import Collection

from msgspec import Struct

from mps_agent.model.codes import Code, Reason
from mps_agent.model.gpu import no_memory_limits
from mps_agent.model.limits import Limits, highest, lowest
from mps_agent.model.overrides import Overrides
from mps_agent.model.status import GateState, GroupStatus, Proof, State
from mps_agent.model.text import count, listing
from mps_agent.mps.protocol import FrontEnd
from mps_agent.supervisor import health
from mps_agent.supervisor.desired import Desired, Tenancy
from mps_agent.supervisor.guarantee import Shortage
from mps_agent.supervisor.health import Health
from mps_agent.supervisor.machine import Machine, Phase

TOLERATED_BLOCKS = 3  # someone's one-off command is no news
WITHDRAW_AFTER = 5.0  # a pod that is admitted while its device is withdrawn can fail for good


class Orphans(Struct, frozen=True):
    """These servers outlived their daemon, and could not be ended yet."""

    pids: Collection[int]
    clients: Collection[int] = ()
    unknown: bool = False  # NVML could not say whether there are other clients

    signalled: bool = True

    @property
    def reason(self) -> Reason:
        fate = ", and ends now that its clients have left"
        if self.clients:
            clients = f"{count(len(self.clients), 'client')} (pid {listing(sorted(self.clients))})"
            fate = f" and is kept for {clients}; it ends when they do"
        elif self.unknown:
            fate = " and is kept, because NVML cannot say whether it has clients"
        elif self.signalled:
            fate = " and does not end on SIGKILL; look for Xid errors in `dmesg`"
        return Code.SERVER_ORPHANED.reason(listing(self.pids), fate)


class Needs(Struct, frozen=True):
    """What the tenants need now, and what they needed a moment ago."""

    present: Limits = Limits()
    earlier: tuple[tuple[Limits, float], ...] = ()  # each with the end of its hold-down


class Shutdown(Struct, frozen=True):
    """The agent is ending: it either still serves its clients, or is cutting them off."""

    serving: bool
    clients: int


class Decision(Struct, frozen=True):
    """What a group must do, and what it says of itself."""

    run_daemon: bool = False
    limits: Limits = Limits()
    exclusive: bool = False
    gate: GateState = GateState.CLOSED
    state: State = State.STARTING
    reason: Reason = Reason()
    needs: Needs = Needs()
    # Whether the GPU may be given new work. A short fault closes only the gate, so that new work
    # waits for a moment and the offer does not flap.
    takes_work: bool = True
    closed_since: float | None = None
    lacks_daemon: bool = False  # for longer than it takes to replace one


class Observed(Struct, frozen=True):
    """All that is known about a group at one instant."""

    machine: Machine = Machine()
    health: Health = Health()
    probed: Limits | None = None  # what the last probe set
    has_clients: bool = False
    pipe_holders: Collection[FrontEnd] = ()
    orphans: Orphans | None = None
    faulted_pods: Collection[str] = ()
    gpu_problem: Reason | None = None
    verdict: Reason | None = None  # of the canaries: the server is wedged, or ignores limits
    suspicion: Reason | None = None  # a canary is overdue
    proof: Proof = Proof()
    fixed_limits: bool = False  # this driver's live servers refuse new limits
    no_access: Reason | None = None  # why a container would not get the GPU
    shortage: Shortage | None = None
    has_memory_limits: bool = True
    exclusive: bool | None = None  # the compute mode that was last tried
    mode_problem: Reason | None = None
    setup: Reason | None = None  # why the agent has not finished starting
    draining: bool = False  # an operator's request, or the agent's end, is waiting for the clients
    shutdown: Shutdown | None = None
    last: Decision = Decision()


def decide(desired: Desired, overrides: Overrides, observed: Observed, now: float) -> Decision:
    """Answer every question about a group from what is wanted and what is known.

    The control pipe has no command for one client, so with tenants the limit is a ceiling: the
    largest share. It is never above the configured limit, or an operator's override of that.
    Where a live server keeps its first limits, the ceiling cannot follow the tenants at all.
    """
    shutdown = observed.shutdown
    run_daemon = not overrides.stopped and (shutdown is None or shutdown.serving)

    needs = _needs(desired.tenancy, observed, now) if desired.tenancy else Needs()
    ceiling = highest([needs.present, *(limits for limits, _ in needs.earlier)])
    configured = overrides.limits(desired.limits)
    limits = configured if observed.fixed_limits else lowest([configured, ceiling])

    exclusive = run_daemon and not desired.blocker and _wants_exclusive(desired)
    state, reason = _state(desired, observed, run_daemon, limits, exclusive, now)
    can_serve = run_daemon and _can_serve(desired, observed, now)
    gate, closed_since, takes_work = GateState.OPEN, None, True
    if observed.shortage or not can_serve:
        closed_since = now if observed.last.closed_since is None else observed.last.closed_since
        will_last = overrides.stopped or observed.gpu_problem or observed.verdict
        may_pass = state is State.STARTING or now - closed_since < WITHDRAW_AFTER
        takes_work = observed.last.takes_work and may_pass and not (will_last or _taken(observed))
    sees_no_tenant = needs.present == Limits()  # so whoever waits would get the whole GPU
    daemon_lacks_the_ceiling = observed.probed == configured and configured != limits
    if not can_serve:
        gate = GateState.CLOSED
    elif desired.tenancy and (sees_no_tenant or daemon_lacks_the_ceiling):
        gate = GateState.AWAITING_TENANTS
    machine = observed.machine
    cannot_launch = not machine.answered and (machine.failing or machine.phase is Phase.WAITING)
    return Decision(
        run_daemon=run_daemon,
        limits=limits,
        exclusive=exclusive,
        gate=gate,
        state=state,
        reason=reason,
        needs=needs,
        takes_work=takes_work,
        closed_since=closed_since,
        lacks_daemon=not takes_work and (cannot_launch or state is State.STOPPED),
    )


def _can_serve(desired: Desired, observed: Observed, now: float) -> bool:
    """Say whether a workload that started now would run, as far as anything shows."""
    machine = observed.machine
    if not machine.answered or machine.misses or observed.draining or observed.shutdown:
        return False
    if desired.settings.start_server and not (observed.health.has_served or observed.orphans):
        return False  # the first server may yet fail
    return not (observed.gpu_problem or _refusal(observed, now))


def _refusal(observed: Observed, now: float) -> Reason | None:
    """Say why a workload would fail or hang, though the GPU works and its daemon answers."""
    of_server = health.refusal(observed.health, now, observed.faulted_pods)
    of_canary = observed.verdict or observed.suspicion
    return of_server or of_canary or observed.no_access or _taken(observed)


def _taken(observed: Observed) -> Reason | None:
    shortage = observed.shortage
    return shortage.reason if shortage and shortage.a_pod_can_give_way else None


def first_needs(desired: Desired, last: GroupStatus | None) -> Needs:
    """Return a new agent's needs. It keeps the last one's ceiling until it has seen the tenants."""
    ceiling = last.wanted_limits if last else Limits()
    memory_fits = 0 < (ceiling.memory_mib or 0) <= desired.gpu.memory_mib
    usable = memory_fits and 0 < (ceiling.thread_percentage or 100) <= 100
    return Needs(ceiling if usable else Limits())


def _needs(tenancy: Tenancy, observed: Observed, now: float) -> Needs:
    """Follow the largest share. Without MPS tenants, that is the whole GPU.

    While the list is not current, it can only raise the need that there was.

    An earlier need is held down for a while: a client keeps for life what it got, and a tenant
    that has passed its gate may not have been seen yet. The whole GPU is held only for a client
    that runs already, since no gate opens on it.
    """
    before = observed.last.needs
    shares = [*(tenant.share for tenant in tenancy.tenants if tenant.mps), *tenancy.expected]
    if not tenancy.known and before.present != Limits():
        shares.append(before.present)
    present = highest(shares)
    earlier = list(before.earlier)
    if present != before.present and (before.present != Limits() or observed.has_clients):
        earlier.append((before.present, now + tenancy.hold_down))
    return Needs(present, tuple((limits, until) for limits, until in earlier if until > now))


def _wants_exclusive(desired: Desired) -> bool:
    if desired.settings.compute_mode != "exclusive" or desired.gpu.instance:  # MIG has no modes
        return False
    if desired.tenancy is None:
        return True
    # The exclusive mode would shut out a pod that never asked for MPS.
    return desired.tenancy.known and {tenant.mps for tenant in desired.tenants} == {True}


def _state(
    desired: Desired,
    observed: Observed,
    run_daemon: bool,
    limits: Limits,
    exclusive: bool,
    now: float,
) -> tuple[State, Reason]:
    """Choose the one state and reason that people see, worst first."""
    machine = observed.machine
    if observed.shutdown:
        return State.STOPPING, _shutdown_reason(observed.shutdown)
    if not run_daemon and machine.phase is Phase.STOPPED:
        return State.STOPPED, Code.STOPPED_BY_OPERATOR.reason()
    if not run_daemon or machine.phase is Phase.REAPING:
        return State.STOPPING, Reason()
    if observed.gpu_problem:
        return State.DEGRADED if machine.answered else State.DOWN, observed.gpu_problem
    refusal = _refusal(observed, now)
    if machine.misses or (machine.blocks > TOLERATED_BLOCKS and not (refusal and machine.answered)):
        return State.DEGRADED, _naming_holders(machine.reason, desired, observed.pipe_holders)
    if not machine.answered:
        down = machine.failing or machine.phase is Phase.WAITING
        return State.DOWN if down else State.STARTING, machine.reason
    if refusal:
        return State.DEGRADED, refusal
    if limits.memory_mib and not observed.has_memory_limits:
        return State.DEGRADED, no_memory_limits(desired.gpu.driver_version)
    if problem := health.problem(observed.health, now):
        return State.DEGRADED, problem
    if observed.orphans:
        return State.DEGRADED, observed.orphans.reason
    if observed.shortage:
        return State.DEGRADED, observed.shortage.reason
    if observed.setup:
        failed = observed.setup.code == Code.SETUP_FAILED
        return State.DEGRADED if failed else State.STARTING, observed.setup
    if observed.last.state is State.STARTING and observed.probed != limits:
        return State.STARTING, Code.SETTING_UP.reason()  # it still has the last agent's limits
    if desired.settings.start_server and not observed.health.has_served:
        return State.STARTING, Code.SERVER_STARTING.reason()
    if observed.mode_problem:
        return State.DEGRADED, observed.mode_problem
    if exclusive and observed.exclusive is None:
        return State.STARTING, Code.SETTING_COMPUTE_MODE.reason()
    return State.READY, Reason()


def _naming_holders(reason: Reason, desired: Desired, front_ends: Collection[FrontEnd]) -> Reason:
    """Add who holds the control pipe. Only tenants can reach it from other pods."""
    pods = {tenant.uid: f" in pod {tenant}" for tenant in desired.tenants}
    holders = [
        each.description + pods.get(each.pod_uid or "-", "")
        for each in front_ends
        if each.on_our_pipe or each.pod_uid in pods
    ]
    if reason.code != Code.CONTROL_PIPE_HELD or not holders:
        return reason
    return Code.CONTROL_PIPE_HELD.reason(f": {listing(holders)}")


def _shutdown_reason(shutdown: Shutdown) -> Reason:
    clients = count(shutdown.clients, "client")
    if not shutdown.clients:
        return Reason()
    if shutdown.serving:
        return Code.WAITING_FOR_CLIENTS.reason(clients)
    return Code.CUTTING_OFF_CLIENTS.reason(clients)
