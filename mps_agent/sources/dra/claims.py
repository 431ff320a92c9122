"""This module reads a ResourceClaim's allocation as shares. It does no I/O."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct, field

from mps_agent.k8s import names
from mps_agent.k8s.pod import Container, Metadata, Pod
from mps_agent.k8s.quantity import parse_quantity
from mps_agent.model.errors import AgentError
from mps_agent.model.gpu import Gpu
from mps_agent.model.limits import MIB, Limits, ThreadRule, refuse_tiny_share
from mps_agent.model.text import listing
from mps_agent.supervisor.desired import Desired

MEMORY = "memory"
THREADS = "threads"
_EXTENDED = "/extended"  # our name for the claim behind extended resources, which no pod can use
GATE_CURE = (
    "Turn on the feature gate DRAConsumableCapacity for the API server, the scheduler and the "
    "kubelet, or use Kubernetes 1.36 or later."
)


class Result(Struct, frozen=True, rename="camel"):
    """This is the API's DeviceRequestAllocationResult: one share of one device."""

    request: str = ""
    driver: str = ""
    pool: str = ""
    device: str = ""
    admin_access: bool = False
    consumed_capacity: dict[str, str] = {}

    @property
    def main_request(self) -> str:
        """The request as containers name it: `gpu` for the `gpu/small` of a `firstAvailable`."""
        return self.request.partition("/")[0]


class _Opaque(Struct, frozen=True):
    driver: str = ""


class _Config(Struct, frozen=True):
    requests: list[str] = []  # none means all
    opaque: _Opaque = _Opaque()


class _Devices(Struct, frozen=True):
    results: list[Result] = []
    config: list[_Config] = []


class _Allocation(Struct, frozen=True):
    devices: _Devices = field(default_factory=_Devices)


class Consumer(Struct, frozen=True):
    """This is the API's ResourceClaimConsumerReference."""

    resource: str = ""
    name: str = ""
    uid: str = ""


class _Status(Struct, frozen=True, rename="camel"):
    allocation: _Allocation = field(default_factory=_Allocation)
    reserved_for: list[Consumer] = []


class Claim(Struct, frozen=True):
    """This is the API's ResourceClaim."""

    metadata: Metadata = field(default_factory=Metadata)
    status: _Status = field(default_factory=_Status)

    def __str__(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.name}"

    @property
    def results(self) -> dict[str, Result]:
        """This driver's results, each under a name that is the same whenever it is read."""
        numbered = enumerate(self.status.allocation.devices.results)
        return {f"{self.metadata.uid}-{n}": r for n, r in numbered if r.driver == names.DRIVER}

    def is_for(self, pod: Pod) -> bool:
        """Say whether the claim is allocated, and reserved for the pod or for a group of pods."""
        users = self.status.reserved_for
        return any(each.uid == pod.metadata.uid or each.resource != "pods" for each in users)


def device_name(gpu: Gpu) -> str:
    return gpu.uuid.lower()


def missing_device(device: str) -> AgentError:
    return AgentError(
        f"the claim is allocated on {device}, which this node does not have now",
        "Look at `nvidia-smi -L`, or delete the pod and its claim.",
    )


def share_of(result: Result, group: Desired) -> Limits:
    """Return what the scheduler has allocated. Without threads, they follow the memory."""
    if result.admin_access:
        raise AgentError("mps-agent gives no adminAccess", "Ask for a share of the GPU instead.")
    if (mib := _memory_mib(result)) is None:
        raise AgentError("the scheduler has allocated no capacity", GATE_CURE)
    total = group.gpu.memory_mib
    threads = int(parse_quantity(result.consumed_capacity.get(THREADS, "0")) or 0)
    if not (0 < mib <= group.gpu.whole_mib and 0 <= threads <= 100):
        raise AgentError(
            f"the claim has {mib} MiB and {threads} threads of {group.gpu}, which has {total} and "
            "100",
            "Delete the pod and its claim.",
        )
    mib = min(mib, total)  # a headroom may have been set since the allocation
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


def results_of(pod: Pod, container: Container, claims: Mapping[str, Claim]) -> dict[str, Result]:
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


def holders(pod: Pod, claims: Mapping[str, Claim]) -> Iterator[tuple[Container, str, Result]]:
    for container in pod.all_containers:
        for name, result in results_of(pod, container, claims).items():
            yield container, name, result


def refuse_unfit_pod(pod: Pod, claims: Mapping[str, Claim]) -> None:
    """Refuse a pod that would start with another share than it means, or with a useless one."""
    for claim in claims.values():
        _refuse_config(claim)
    for container in pod.all_containers:
        results = list(results_of(pod, container, claims).values())
        if len(results) > 1:  # it has one pipe directory
            raise AgentError(
                f"container {container.name} of pod {pod} would get {_describe(results)}, and MPS "
                "serves a process from one",
                "Give each container one request, for one device.",
            )
        for result in results:
            cure = 'Give memory a unit, as in "4000Mi": a bare number counts bytes.'
            refuse_tiny_share(_memory_mib(result), f"the request {result.request}", cure)


def _refuse_config(claim: Claim) -> None:
    """Refuse `config` that can only be meant for this driver, which would ignore it."""
    devices = claim.status.allocation.devices
    for config in devices.config:
        covered = [
            result
            for result in devices.results
            if not config.requests or {result.request, result.main_request} & {*config.requests}
        ]
        # In a `firstAvailable`, another driver's config may be for a choice that was not taken.
        only_ours = all(r.driver == names.DRIVER and "/" not in r.request for r in covered)
        if covered and (only_ours or config.opaque.driver == names.DRIVER):
            raise AgentError(
                f"claim {claim} has config for {config.opaque.driver}, which mps-agent does not "
                "read, so it would not set the share",
                "Remove it, and ask with capacity.requests, as in {memory: 3Gi}.",
            )


def _memory_mib(result: Result) -> int | None:
    text = result.consumed_capacity.get(MEMORY)
    return None if text is None else int((parse_quantity(text) or 0) // MIB)


def _describe(results: Sequence[Result]) -> str:
    gpus = len({result.device for result in results})
    what = f"{gpus} GPUs" if gpus > 1 else f"{len(results)} shares of a GPU"
    return f"{what} (requests {listing(result.request for result in results)})"
