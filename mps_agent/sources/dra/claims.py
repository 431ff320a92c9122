"""Reads a ResourceClaim's allocation as shares. It does no I/O."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from mps_agent.k8s import names
from mps_agent.k8s.pod import Container, Metadata, Pod, parse_quantity
from mps_agent.model.client_options import CLAIM_PARAMETERS, ClientOptions
from mps_agent.model.errors import AgentError
from mps_agent.model.gpu import Gpu
from mps_agent.model.limits import MIB, Limits, ThreadRule, refuse_tiny_share
from mps_agent.model.text import listing, plain
from mps_agent.supervisor.desired import Desired

API = "/apis/resource.k8s.io/v1"
MEMORY = "memory"
THREADS = "threads"
_EXTENDED = "/extended"  # our name for the claim behind extended resources, which no pod can use
GATE_CURE = (
    "Turn on the feature gate DRAConsumableCapacity for the API server, the scheduler and the "
    "kubelet, or use Kubernetes 1.36 or later."
)


class DeviceResult(Struct, frozen=True, rename="camel"):
    """The API's DeviceRequestAllocationResult: one share of one device."""

    request: str = ""
    driver: str = ""
    pool: str = ""
    device: str = ""
    admin_access: bool = False
    consumed_capacity: dict[str, str] = {}
    parameters: dict[str, object] = {}  # not the API's: `Claim.results` takes them from the config

    @property
    def memory_mib(self) -> int | None:
        text = self.consumed_capacity.get(MEMORY)
        return None if text is None else int((parse_quantity(text) or 0) // MIB)

    @property
    def threads(self) -> int:
        return int(parse_quantity(self.consumed_capacity.get(THREADS, "0")) or 0)

    @property
    def options(self) -> ClientOptions:
        return ClientOptions.parse(self.parameters, CLAIM_PARAMETERS)

    @property
    def main_request(self) -> str:
        """The request as containers name it: `gpu` for the `gpu/small` of a `firstAvailable`."""
        return self.request.partition("/")[0]


class _Opaque(Struct, frozen=True):
    driver: str = ""
    parameters: object = None


class _DeviceConfig(Struct, frozen=True):
    requests: list[str] = []  # none means all
    opaque: _Opaque = _Opaque()

    def covers(self, result: DeviceResult) -> bool:
        return not self.requests or bool({result.request, result.main_request} & {*self.requests})


class _Devices(Struct, frozen=True):
    results: list[DeviceResult] = []
    config: list[_DeviceConfig] = []


class _Allocation(Struct, frozen=True):
    devices: _Devices = field(default_factory=_Devices)


class ConsumerReference(Struct, frozen=True):
    resource: str = ""
    name: str = ""
    uid: str = ""


class _ClaimStatus(Struct, frozen=True, rename="camel"):
    allocation: _Allocation = field(default_factory=_Allocation)
    reserved_for: list[ConsumerReference] = []


class Claim(Struct, frozen=True):
    metadata: Metadata = field(default_factory=Metadata)
    status: _ClaimStatus = field(default_factory=_ClaimStatus)

    def __str__(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.name}"

    @property
    def results(self) -> dict[str, DeviceResult]:
        """This driver's results, each under a name that is the same whenever it is read."""
        numbered = enumerate(self.status.allocation.devices.results)
        ours = ((n, result) for n, result in numbered if result.driver == names.DRIVER)
        return {f"{self.metadata.uid}-{n}": self._with_parameters(result) for n, result in ours}

    def _with_parameters(self, result: DeviceResult) -> DeviceResult:
        """Add this driver's parameters. The claim's come after its class's, and so win."""
        for config in self.status.allocation.devices.config:
            given = config.opaque.parameters
            if (
                config.opaque.driver == names.DRIVER
                and config.covers(result)
                and isinstance(given, dict)
            ):
                result = replace(result, parameters=result.parameters | given)
        return result

    def is_for(self, pod: Pod) -> bool:
        """Say whether the claim is allocated, and reserved for the pod or for a group of pods."""
        users = self.status.reserved_for
        return any(each.uid == pod.metadata.uid or each.resource != "pods" for each in users)


class _DeviceCapacity(Struct, frozen=True):
    value: str = "0"


class _SliceDevice(Struct, frozen=True, rename="camel"):
    allow_multiple_allocations: bool = False
    capacity: dict[str, _DeviceCapacity] = {}
    attributes: dict[str, dict[str, object]] = {}


class _SliceSpec(Struct, frozen=True):
    devices: list[_SliceDevice] = []


class ResourceSlice(Struct, frozen=True):
    metadata: Metadata = field(default_factory=Metadata)
    spec: _SliceSpec = field(default_factory=_SliceSpec)


def device_name(gpu: Gpu) -> str:
    return gpu.uuid.lower()


def missing_device(device: str) -> AgentError:
    return AgentError(
        f"the claim is allocated on {device}, which this node does not have now",
        "Look at `nvidia-smi -L`, or delete the pod and its claim.",
    )


def share_of(result: DeviceResult, group: Desired) -> Limits:
    """Return what the scheduler has allocated. Without threads, they follow the memory."""
    if result.admin_access:
        raise AgentError("mps-agent gives no adminAccess", "Ask for a share of the GPU instead.")
    if (mib := result.memory_mib) is None:
        raise AgentError("the scheduler has allocated no capacity", GATE_CURE)
    total = group.gpu.memory_mib
    threads = result.threads
    if not (0 < mib <= group.gpu.whole_mib and 0 <= threads <= 100):
        raise AgentError(
            f"the claim has {mib} MiB and {threads} threads of {group.gpu}, which has {total} and "
            "100",
            "Delete the pod and its claim.",
        )
    mib = min(mib, total)  # a headroom may have been set since the allocation
    if not result.options.thread_limit:
        return Limits(mib)
    if not threads:
        return group.share_of(mib, total)
    # The scheduler has counted these, so they are not raised. The pod is told if they are too few.
    return Limits(mib, ThreadRule(group.thread_factor).percentage(threads, 100))


def claim_names(pod: Pod) -> dict[str, str]:
    """Map the pod's own name for each of its claims to the ResourceClaim's."""
    entries = (*pod.spec.resource_claims, *pod.status.resource_claim_statuses)
    named = {each.name: each.resource_claim_name for each in entries if each.resource_claim_name}
    extended = pod.status.extended_resource_claim_status.resource_claim_name
    return named | ({_EXTENDED: extended} if extended else {})


def claim_count(pod: Pod) -> int:
    """Count the pod's claims, with those that have not been made yet."""
    extended = pod.status.extended_resource_claim_status.resource_claim_name
    return len(pod.spec.resource_claims) + bool(extended)


def results_of(
    pod: Pod, container: Container, claims: Mapping[str, Claim]
) -> dict[str, DeviceResult]:
    """Return the results that a container gets. `claims` is by the pod's own names."""
    mappings = pod.status.extended_resource_claim_status.request_mappings
    uses = [(used.name, used.request) for used in container.resources.claims]
    uses += [(_EXTENDED, m.request_name) for m in mappings if m.container_name == container.name]
    return {
        name: result
        for claim, request in uses
        if claim in claims
        for name, result in claims[claim].results.items()
        if request in ("", result.main_request)
    }


def holders(pod: Pod, claims: Mapping[str, Claim]) -> Iterator[tuple[Container, str, DeviceResult]]:
    for container in pod.all_containers:
        for name, result in results_of(pod, container, claims).items():
            yield container, name, result


def together(pod: Pod, claims: Mapping[str, Claim]) -> dict[str, Sequence[DeviceResult]]:
    """Map each result that a container gets beside others to all of that container's results."""
    by_container = (results_of(pod, container, claims) for container in pod.all_containers)
    return {name: list(own.values()) for own in by_container if len(own) > 1 for name in own}


def refuse_unfit_pod(
    pod: Pod, claims: Mapping[str, Claim], groups: Mapping[str, Desired], may_lift_threads: bool
) -> None:
    """Refuse a pod that would start with another share than it means, or with a useless one.

    `groups` are the node's, by the names of their devices.
    """
    for claim in claims.values():
        _refuse_config(claim)
    joint = together(pod, claims)
    for container in pod.all_containers:
        results = results_of(pod, container, claims)
        who = f"container {container.name} of pod {pod}"
        own = list(results.values())
        if len(own) > 1 and not all(_is_whole_card(each, groups) for each in own):
            raise AgentError(
                f"{who} would get {_describe(own)}, and MPS serves a process from one",
                "Give each container a share of one GPU, or several whole GPUs without MIG.",
            )
        if any(
            {r.device for r in joint.get(name, own)} != {r.device for r in own} for name in results
        ):
            raise AgentError(
                f"{who} shares only some of its GPUs with another container",
                "Give both the same requests, or different ones.",
            )
        for result in own:
            cure = 'Give memory a unit, as in "4000Mi": a bare number counts bytes.'
            refuse_tiny_share(result.memory_mib, f"the request {result.request}", cure)
            result.options.refuse_if_forbidden(may_lift_threads)
            result.options.per_process(Limits(result.memory_mib))


def _is_whole_card(result: DeviceResult, groups: Mapping[str, Desired]) -> bool:
    if result.device not in groups:
        raise missing_device(result.device)
    gpu = groups[result.device].gpu
    return not gpu.instance and (result.memory_mib or 0) >= gpu.memory_mib


def _refuse_config(claim: Claim) -> None:
    """Refuse `config` that can only be meant for this driver, which would ignore it."""
    devices = claim.status.allocation.devices
    known = CLAIM_PARAMETERS.values()
    for config in devices.config:
        covered = list(filter(config.covers, devices.results))
        given = config.opaque.parameters
        if config.opaque.driver == names.DRIVER:
            keys = (
                given.keys() - {"apiVersion", "kind"} if isinstance(given, dict) else {str(given)}
            )
            if covered and (unknown := sorted(keys.difference(known))):
                raise AgentError(
                    f"claim {claim} has the unknown parameter {plain(unknown[0], 70)}",
                    f"The parameters are {listing(known)}. Ask for memory with capacity.requests.",
                )
        # In a `firstAvailable`, another driver's config may be for a choice that was not taken.
        elif covered and all(r.driver == names.DRIVER and "/" not in r.request for r in covered):
            raise AgentError(
                f"claim {claim} has config for {config.opaque.driver}, which mps-agent does not "
                "read, so it would not set the share",
                "Remove it, and ask with capacity.requests, as in {memory: 3Gi}.",
            )


def _describe(results: Sequence[DeviceResult]) -> str:
    gpus = len({result.device for result in results})
    what = f"{gpus} GPUs" if gpus > 1 else f"{len(results)} shares of a GPU"
    return f"{what} (requests {listing(result.request for result in results)})"
