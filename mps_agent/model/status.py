"""What a group publishes in `status.json`.

Fields are only ever added, each with a default, so that old and new versions read each
other's files.
"""

from collections.abc import Collection, Iterable
from datetime import datetime
from enum import Enum, StrEnum, auto
from typing import Annotated, Protocol

from msgspec import Meta, Struct
from msgspec.structs import replace

from mps_agent.model.codes import Code, Reason, ViolationKind
from mps_agent.model.limits import Limits
from mps_agent.model.text import sentences

VERSION = 1
HEARTBEAT_INTERVAL = 2.0
STALE_AFTER = 10.0
VERIFIED_FOR = 5.0  # limits are read back every 2 s
NODE_SERVICE = "node"  # the `source` of a GPU that has no group, and waits for a reset

Timestamp = Annotated[datetime, Meta(tz=True)]
Whole = Annotated[int, Meta(ge=0, le=1 << 53)]  # so that no reader's arithmetic overflows


# The node service reports these kinds for a group whose agent is gone.
UNATTENDED_KINDS = (ViolationKind.NO_DAEMON, ViolationKind.NO_RESERVATION)


class State(StrEnum):
    """A group's states, which docs/reference.md explains."""

    STARTING = "starting"
    READY = "ready"
    DEGRADED = "degraded"
    DOWN = "down"
    STOPPING = "stopping"
    STOPPED = "stopped"
    UNSUPERVISED = "unsupervised"
    UNKNOWN = "unknown"  # only `status --cluster` says this, of a node that it cannot ask


class GateState(Enum):
    """The gate says who may start as a client."""

    CLOSED = auto()
    AWAITING_TENANTS = auto()  # a daemon serves, but a tenant must wait for its ceiling
    OPEN = auto()


class AccessStatus(Struct, frozen=True):
    """How containers get a GPU from the device plugin or the DRA driver."""

    strategy: str = ""
    problem: str | None = None  # why that cannot work
    warning: str | None = None  # why it may not
    cure: str = ""


class GpuStatus(Struct, frozen=True):
    uuid: str | None = None
    name: str | None = None
    memory_mib: Whole | None = None
    driver_version: str | None = None
    usable_mib: Whole | None = None  # its total, less what the driver reserves
    headroom_mib: Whole = 0  # left out of `memory_mib`, which shares are parts of
    sms: Whole | None = None
    access: AccessStatus | None = None
    minor: Whole | None = None  # the N of /dev/nvidiaN
    card_uuid: str | None = None  # only for a MIG instance

    @property
    def whole_mib(self) -> int | None:
        """The memory before a headroom is taken off."""
        return self.memory_mib and self.memory_mib + self.headroom_mib


class Verdict(StrEnum):
    PROVED = "proved"
    UNPROVED = "unproved"
    IGNORED = "ignored"


class Proof(Struct, frozen=True):
    """Whether CUDA has been seen to hold a client of this GPU to its share."""

    verdict: str = Verdict.UNPROVED
    detail: str = ""  # what the canary saw, or why there is no proof
    driver_version: str | None = None
    agent_version: str | None = None
    at: Timestamp | None = None


class ServerStatus(Struct, frozen=True):
    """One MPS server, with the limits that its next client gets."""

    pid: Whole
    state: str  # NVIDIA's INITIALIZING, ACTIVE or FAULT; ORPHANED once its daemon is gone
    uid: Whole | None = None
    memory_mib: Whole | None = None
    limits: Limits | None = None


class ClientStatus(Struct, frozen=True):
    """One process on the GPU. None is unknown."""

    pid: Whole
    memory_mib: Whole | None = None
    sm_percent: Whole | None = None
    user: str | None = None
    command: str | None = None  # in a file, only its name; `status` adds the arguments
    namespace: str | None = None
    pod: str | None = None
    container: str | None = None
    share_mib: Whole | None = None  # the memory limit in its own environment
    graphics: bool = False  # it uses only Vulkan or OpenGL, which MPS cannot limit
    unit: str | None = None  # outside pods: its systemd service or Slurm job
    started: Whole | None = None  # in clock ticks since boot; with `pid`, it names one process
    booking: str | None = None  # on a host: the id of the booking that it belongs to


class HostBooking(Struct, frozen=True):
    """A job's place on a host's GPU, or in the queue for it."""

    number: Whole  # in the order of arrival
    uid: Whole
    pid: Whole  # of the command that `exec` or `run` became
    memory_mib: Whole  # 0 if it names no share, or waits for something other than room
    waits: bool = False
    user: str = ""

    @property
    def id(self) -> str:
        """This tells it from an earlier booking that had its number."""
        return f"{self.number}.{self.pid}"


class BookingRules(Struct, frozen=True):
    """These rules say how much may be booked on a host. None is no limit."""

    factor: Annotated[float, Meta(ge=1, le=100)] = 1  # times the GPU's memory
    allowance_mib: Whole | None = None  # for each user, over all GPUs
    by_user: dict[str, Whole | None] = {}  # by name or uid

    def allowance_of(self, booking: HostBooking) -> int | None:
        by_uid = self.by_user.get(str(booking.uid), self.allowance_mib)
        return self.by_user.get(booking.user, by_uid)


class ContainerUse(Struct, frozen=True):
    """What the processes of one container use together."""

    name: str
    memory_mib: Whole | None = None
    sm_percent: Whole | None = None


class TenantStatus(Struct, frozen=True):
    namespace: str
    name: str
    uid: str = ""
    mps: bool = False  # False: it shares the GPU, but never asked for MPS
    share: Limits = Limits()
    container: str | None = None  # where the share is one container's, not the pod's
    memory_mib: Whole | None = None  # in use
    sm_percent: Whole | None = None
    containers: list[ContainerUse] = []
    driver_limit_mib: Whole | None = None  # read back from the driver
    must_restart: bool = False  # it was hit by a FAULT, or has lost its server
    request_mib: Whole | None = None  # what the scheduler booked; `share` is the limit
    claim: str | None = None  # under DRA: tenants that have the same one have one share together
    mps_observed: bool | None = None  # whether its processes are seen to use MPS; None is unknown
    processes: Whole = 1  # into how many parts the share is divided
    priority: str = "normal"
    workload: str | None = None  # the Deployment, Job or the like that the pod belongs to
    pending: bool = False  # its containers have not started yet

    @property
    def booked_mib(self) -> int | None:
        """The request. An older agent gives none, and then the share stands for it."""
        return self.request_mib or self.share.memory_mib


class BookedTenant(Protocol):
    """A tenant, as far as the scheduler's count of the GPU's memory goes."""

    @property
    def claim(self) -> str | None: ...

    @property
    def booked_mib(self) -> int | None: ...


def total(values: Iterable[int | None]) -> int | None:
    """Add up what is known, which is a lower bound. Return None if nothing is."""
    values = list(values)
    known = [value for value in values if value is not None]
    return sum(known) if known or not values else None


def bookings(tenants: Iterable[BookedTenant]) -> list[int]:
    """List the MiB that the scheduler has booked for these tenants, with each claim once."""
    by_share = {tenant.claim or n: tenant.booked_mib or 0 for n, tenant in enumerate(tenants)}
    return list(by_share.values())


def booked_mib(tenants: Iterable[BookedTenant]) -> int:
    return sum(bookings(tenants))


class Violation(Struct, frozen=True):
    kind: str
    message: str
    namespace: str | None = None
    pod: str | None = None
    pod_uid: str | None = None
    pids: list[Whole] = []
    action: str | None = None  # what enforcement did about it
    cure: str = ""
    spared: bool = False  # its pod is seen to work, so it is never evicted for this
    harm_rank: Whole | None = None  # if it takes what other pods have booked: 0 gives way first

    def __str__(self) -> str:
        return sentences(self.message, self.cure)


class Unattended(Struct, frozen=True):
    """`unattended.json`: the pods that a group without agent and daemon still has."""

    version: Whole = VERSION
    tenants: list[TenantStatus] = []
    violations: list[Violation] = []
    reason: Reason | None = None  # where there is more to say than that it has no agent


class GroupStatus(Struct, frozen=True, kw_only=True):
    version: Whole = VERSION
    name: str
    state: State
    reason: str = ""
    reason_code: str = ""
    cure: str = ""  # only where it is more exact than that of `reason_code`
    takes_work: bool | None = None  # whether the GPU is offered; an older agent does not say
    updated_at: Timestamp | None = None
    updated_monotonic: float | None = None  # the same instant, on the node's monotonic clock
    agent_version: str | None = None
    simulated: bool = False
    gpu: GpuStatus = GpuStatus()
    agent_pid: Whole | None = None
    daemon_pid: Whole | None = None
    source: str | None = None  # the command that supervises it
    probe_seconds: float | None = None
    multi_user: bool = False
    has_memory_limits: bool = True
    restarts: Whole = 0
    restart_causes: dict[str, Whole] = {}
    event_counts: dict[str, Whole] = {}  # by code, over all of the group's agents
    limits: Limits = Limits()  # in force: read back from the daemon
    limits_verified_at: Timestamp | None = None  # when they last were
    proof: Proof | None = None  # that they hold; None from an agent that does not try
    fixed_limits: bool = False  # this driver's live servers refuse new limits
    wanted_limits: Limits = Limits()
    configured_limits: Limits | None = None  # only while `mps-agent limits` overrides them
    client_priority: str | None = None
    draining: bool = False  # a restart or stop is waiting for the clients
    pending: str | None = None  # a change of configuration that is waiting for them
    replaced_pod: str | None = None  # a deleted pod that stays, since the daemon or agent is in it
    awaits_successor: bool = False  # that pod's agent serves on, until the next pod's takes over
    staying: Reason | None = None  # what a DaemonSet's agent that has had SIGTERM is waiting for
    units: str | None = None  # under the device plugin: what the GPU is offered as
    skipped_gpus: list[str] = []  # why the agent leaves other GPUs out; its first group says this
    servers: list[ServerStatus] = []
    clients: list[ClientStatus] = []
    other_processes: list[ClientStatus] = []  # on the GPU, but not through MPS
    usage_known: bool = False  # whether NVML answered
    sampled_monotonic: float | None = None  # when it last did, on the node's monotonic clock
    violations: list[Violation] = []
    waiting_clients: list[Whole] = []  # held up by another uid's server
    bookings: list[HostBooking] = []
    booking_rules: BookingRules | None = None  # only on a host
    tenants: list[TenantStatus] = []
    shortfall_mib: Whole = 0  # by which the tenants' requests exceed the usable memory
    tenants_known: bool | None = None  # None where limits do not follow tenants
    # Only in `status --cluster`:
    node: str | None = None
    reservation: str | None = None
    agent_pod: str | None = None  # as NAMESPACE/NAME
    closed: str | None = None  # why KAI's scheduler is made to pass the GPU over
    live: bool | None = None  # whether the node service has just confirmed `state`
    outdated: str | None = None  # "version" or "settings", where a new pod would have others

    @property
    def full_name(self) -> str:
        """The name that tells this group from all others in a cluster."""
        return f"{self.node}/{self.name or '*'}" if self.node else self.name

    @property
    def used_mib(self) -> int | None:
        """What the GPU's processes hold, without its MPS server."""
        processes = [*self.clients, *self.other_processes]
        return total(each.memory_mib for each in processes) if self.usage_known else None

    @property
    def present_violations(self) -> list[Violation]:
        """The violations, without those that only an agent which is gone has reported."""
        attended = self.state is not State.UNSUPERVISED
        return [each for each in self.violations if attended or each.kind in UNATTENDED_KINDS]

    @property
    def lacks_headroom(self) -> bool:
        """Whether shares that fit `memory_mib` can exceed what the driver leaves, and now do."""
        return bool(self.shortfall_mib) and (self.gpu.memory_mib or 0) > (self.gpu.usable_mib or 0)

    @property
    def limits_unverified_for(self) -> float | None:
        """The age of `limits` in seconds when this was written, if that is too old to rely on."""
        if not (self.updated_at and self.limits_verified_at):
            return None
        seconds = (self.updated_at - self.limits_verified_at).total_seconds()
        return seconds if seconds > VERIFIED_FOR else None

    def __post_init__(self) -> None:
        found = [self.limits, self.wanted_limits, *(tenant.share for tenant in self.tenants)]
        for limits in found:
            if max(abs(limits.memory_mib or 0), abs(limits.thread_percentage or 0)) > 1 << 53:
                raise ValueError("a limit is out of range")

    def as_seen_by(self, pod_uids: Collection[str]) -> "GroupStatus":
        """Return what the owners of these pods may know. A message can name other teams' pods."""
        return GroupStatus(
            name=self.name,
            state=self.state,
            reason=self.reason_code,
            reason_code=self.reason_code,
            cure="If that lasts, tell an operator." if self.reason_code else "",
            takes_work=self.takes_work,
            gpu=self.gpu,
            tenants=[each for each in self.tenants if each.uid in pod_uids],
            tenants_known=self.tenants_known,
            violations=[each for each in self.violations if each.pod_uid in pod_uids],
        )

    @property
    def advice(self) -> str:
        """The cure for `reason`, in commands that work where this status is being read."""
        code = Code.of(self.reason_code)
        if not (self.agent_pod and code.remote_cure) and (self.cure or not self.reason_code):
            return self.cure
        tool = "kubectl mps" if self.node else "mps-agent"
        return code.cure_for(self.full_name, tool, self.agent_pod or "")

    @property
    def explanation(self) -> str:
        """The reason, and what to do about it."""
        return sentences(self.reason, self.advice) if self.reason else ""

    def because(self, state: State, reason: Reason) -> "GroupStatus":
        """Return this status with another state and reason, as a reader has found them."""
        return replace(
            self,
            state=state,
            reason_code=reason.code,
            reason=reason.message,
            cure=reason.cure,
            takes_work=self.takes_work and None,  # the agent's word no longer holds
        )


def driver_has_memory_limits(version: str | None) -> bool:
    """Say whether a driver is from CUDA 11.5 on. An unknown one counts as new."""
    return (driver_major(version) or 495) >= 495


def driver_major(version: str | None) -> int | None:
    major = (version or "").partition(".")[0]
    return int(major) if major.isdecimal() and len(major) < 9 else None
