"""What a source wants of a group, which is all that it can say."""

from pathlib import Path

from msgspec import Struct

from mps_agent.model.client_options import ClientOptions
from mps_agent.model.codes import Reason
from mps_agent.model.gpu import Gpu, GroupSettings, Setup, least_threads
from mps_agent.model.limits import Limits, ThreadRule, share
from mps_agent.model.paths import ContainerMounts, GroupPaths
from mps_agent.model.status import BookingRules, Violation


class Tenant(Struct, frozen=True):
    namespace: str
    name: str
    uid: str
    mps: bool
    share: Limits
    container: str | None = None  # where the share is one container's, not the pod's
    containers: dict[str, str] = {}  # the running ones: id to name
    gpu_container: str = ""  # the name of the one that gets the GPU
    run_as_user: int | None = None
    shares_shm: bool = False
    hides_shm: bool = False  # its own /dev/shm is in the place of the shared one
    leaving: bool = False
    claim: str | None = None  # under DRA: tenants that have the same one have one share together
    request_mib: int | None = None  # where the scheduler may have booked less than the share
    replaced: tuple[str, ...] = ()  # the pod's own variables and mounts that ours have replaced
    options: ClientOptions = ClientOptions()
    ignored: tuple[str, ...] = ()  # its annotations that count only under KAI
    workload: str | None = None
    pending: bool = False

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def booked_mib(self) -> int | None:
        return self.request_mib or self.share.memory_mib


class Tenancy(Struct, frozen=True):
    """A tenancy lists a group's tenants, whose shares its ceiling follows."""

    known: bool = False  # whether the list is recent enough to go by
    tenants: tuple[Tenant, ...] = ()  # oldest first
    expected: tuple[Limits, ...] = ()  # shares to cover, though no tenant is listed for them
    hold_down: float = 0.0
    violations: tuple[Violation, ...] = ()  # those that only the source can see


class Desired(Struct, frozen=True):
    name: str
    gpu: Gpu
    source: str  # the command, as status shows it
    root: Path
    settings: GroupSettings = GroupSettings()
    limits: Limits = Limits()  # as configured
    tenancy: Tenancy | None = None  # None where the limits do not follow tenants
    mounts: ContainerMounts | None = None
    blocker: Reason | None = None  # why no daemon may run
    thread_factor: float = 1
    thread_limit: bool = True  # whether a tenant's threads follow from its part of the GPU
    booking_rules: BookingRules | None = None  # only on a host
    node: str | None = None  # only in a cluster

    @property
    def thread_rule(self) -> ThreadRule:
        return ThreadRule(self.thread_factor, least_threads(self.gpu.sms))

    def share_of(self, numerator: int, denominator: int) -> Limits:
        """Return what a tenant gets for a part of this GPU."""
        both = share(numerator, denominator, self.gpu.memory_mib, self.thread_rule)
        return both if self.thread_limit else Limits(both.memory_mib)

    def variables(self, share: Limits, options: ClientOptions) -> dict[str, str]:
        """Return the variables of a container with this share of the GPU."""
        return options.variables(share, self.gpu.whole_mib, least_threads(self.gpu.sms))

    @property
    def paths(self) -> GroupPaths:
        return GroupPaths(self.root, self.name)

    @property
    def setup(self) -> Setup:
        return Setup(self.gpu, self.limits, self.settings)

    @property
    def tenants(self) -> tuple[Tenant, ...]:
        return self.tenancy.tenants if self.tenancy else ()
