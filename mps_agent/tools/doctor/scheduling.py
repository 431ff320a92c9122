"""Tells why a pod of DRA or of the device plugin has no node.

The scheduler says the same of a request that can never be met and of one that must only wait.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

from msgspec import Struct, field

from mps_agent.k8s import names
from mps_agent.k8s.api import Api, ApiError, namespaced
from mps_agent.k8s.nodes import Node
from mps_agent.k8s.pod import Pod, parse_quantity
from mps_agent.model.text import listing, plain
from mps_agent.sources.dra.claims import API, MEMORY, THREADS, ResourceSlice
from mps_agent.tools.doctor.findings import Finding, error

Amounts = Mapping[str, str | int]  # Kubernetes quantities, by capacity or by resource
_EQUALITY = re.compile(
    r"""device\.attributes\[["']mps-agent\.io["']\]\.(\w+)\s*==\s*(["'])([^"'\\]*)\2"""
)
_FULL = error(
    "cluster-full",
    "it has no node: its request would fit an empty GPU, but no GPU that it may use has room now",
    "Wait, ask for less, or free a share. Check its selectors and tolerations too.",
)


class _CapacityRequirements(Struct, frozen=True):
    requests: dict[str, str | int] = {}


class _DeviceSelector(Struct, frozen=True):
    cel: dict[str, str] = {}


class _Choice(Struct, frozen=True, rename="camel"):
    device_class_name: str = ""
    capacity: _CapacityRequirements = field(default_factory=_CapacityRequirements)
    selectors: list[_DeviceSelector] = []


class _DeviceRequest(Struct, frozen=True, rename="camel"):
    exactly: _Choice | None = None
    first_available: list[_Choice] = []


class _DeviceClaim(Struct, frozen=True):
    requests: list[_DeviceRequest] = []


class _ClaimSpec(Struct, frozen=True):
    devices: _DeviceClaim = field(default_factory=_DeviceClaim)
    spec: "_ClaimSpec | None" = None  # a template has the claim's spec inside its own


class _Claim(Struct, frozen=True):
    spec: _ClaimSpec


async def why_unscheduled(api: Api, pod: Pod) -> Finding | None:
    """Name the cause, or return None if the request, or the user's rights, do not show it."""
    with contextlib.suppress(ApiError):
        return await _of_claims(api, pod) or await _of_units(api, pod)
    return None


async def _of_claims(api: Api, pod: Pod) -> Finding | None:
    asked: list[list[_Choice]] = []  # the choices of each request that only we can serve
    for entry in pod.spec.resource_claims:
        template = entry.resource_claim_template_name
        kind = "ResourceClaimTemplate" if template else "ResourceClaim"
        name = template or entry.resource_claim_name
        path = namespaced(API, pod.metadata.namespace, f"{kind.lower()}s", name)
        if (claim := await api.get(path, _Claim)) is None:
            message = f"it has no node: its namespace has no {kind} {name}"
            return error("no-claim", message, "Create that, or correct the name in the pod.")
        asked += _our_requests(claim.spec.spec or claim.spec)
    if not asked:
        return None
    requests = [[each.capacity.requests for each in choices] for choices in asked]
    for choices in requests:
        unknown = [sorted(each.keys() - {MEMORY, THREADS}) for each in choices]
        if all(unknown):
            message = f"it has no node: no GPU has a capacity called {plain(unknown[0][0], 70)}"
            cure = f"Create the claim again. The capacities are {MEMORY} and {THREADS}."
            return error("unknown-capacity", message, cure)
    selector = f"spec.driver={names.DRIVER}"
    slices = await api.list_all(f"{API}/resourceslices", ResourceSlice, fieldSelector=selector)
    devices = [device for each in slices.items for device in each.spec.devices]
    gpus = [{key: size.value for key, size in each.capacity.items()} for each in devices]
    if not gpus:
        message = "it has no node: the DRA driver offers no GPU"
        return error("no-gpus", message, "Ask an operator to run `kubectl mps doctor`.")
    attributes = [
        {key: str(value) for key, typed in each.attributes.items() for value in typed.values()}
        for each in devices
    ]
    full = _if_full(pod, "cannot allocate all claims")
    return _too_large(requests, gpus, "GPU") or (full and _of_selectors(asked, attributes)) or full


def _of_selectors(
    asked: Sequence[Sequence[_Choice]], gpus: Sequence[Mapping[str, str]]
) -> Finding | None:
    """The scheduler says the same of a selector that matches nothing as of a full cluster."""
    cure = f"The GPUs' models are {listing(sorted({each.get('model', '?') for each in gpus}), 20)}."
    is_unsure = False
    for choices in asked:
        wanted = [_equalities(each) for each in choices]
        is_unsure |= None in wanted
        if all(own and not any(own <= gpu.items() for gpu in gpus) for own in wanted):
            terms = " and ".join(f'{key} == "{text}"' for key, text in sorted(wanted[-1] or ()))
            return error("no-match", f"it has no node: no GPU has {plain(terms, 200)}", cure)
    message = "it has no node: either no GPU matches its selectors, or those that do are full"
    return error("unscheduled", message, cure) if is_unsure else None


def _equalities(choice: _Choice) -> set[tuple[str, str]] | None:
    """Return the attributes that a choice demands, or None if it takes CEL to tell."""
    terms = (t for each in choice.selectors for t in each.cel.get("expression", "").split("&&"))
    matches = [_EQUALITY.fullmatch(term.strip()) for term in terms]
    return None if None in matches else {(each[1], each[3]) for each in matches if each}


def _our_requests(spec: _ClaimSpec) -> Iterator[list[_Choice]]:
    for request in spec.devices.requests:
        choices = [request.exactly] if request.exactly else request.first_available
        if choices and all(each.device_class_name == names.DRIVER for each in choices):
            yield choices


async def _of_units(api: Api, pod: Pod) -> Finding | None:
    def ours(resources: Mapping[str, object]) -> dict[str, str]:
        return {k: str(v) for k, v in resources.items() if k.startswith(f"{names.DRIVER}/")}

    requests = [[asked] for c in pod.all_containers if (asked := ours(c.resources.limits))]
    if not requests:
        return None
    found = await api.list_all("/api/v1/nodes", Node, resourceVersion="0")
    nodes = [ours(node.status.allocatable) for node in found.items]
    offered = {name for node in nodes for name, units in node.items() if _size(units)}
    if unknown := sorted({name for (asked,) in requests for name in asked} - offered):
        cure = f"The nodes offer {listing(sorted(offered)) or 'no resource of the device plugin'}."
        return error("unknown-capacity", f"it has no node: none offers {unknown[0]}", cure)
    return _too_large(requests, nodes, "node") or _if_full(pod, f"Insufficient {names.DRIVER}/")


def _too_large(
    requests: Sequence[Sequence[Amounts]], offers: Sequence[Amounts], what: str
) -> Finding | None:
    def fits(asked: Amounts, offer: Amounts) -> bool:
        return all(_size(size) <= _size(offer.get(key, 0)) for key, size in asked.items())

    for choices in requests:
        if not any(fits(asked, offer) for asked in choices for offer in offers):
            asked = choices[-1]
            most = {key: max((each.get(key, 0) for each in offers), key=_size) for key in asked}
            message = f"it has no node: it asks for {_words(asked)}, which no {what} could ever fit"
            return error("too-large", message, f"The largest has {_words(most)}. Ask for less.")
    return None


def _if_full(pod: Pod, scheduler_says: str) -> Finding | None:
    """Believe in a full cluster only if the scheduler has found nothing else in the way."""
    return _FULL if any(scheduler_says in c.message for c in pod.status.conditions) else None


def _size(quantity: str | int) -> Fraction:
    return parse_quantity(str(quantity)) or Fraction()


def _words(amounts: Amounts) -> str:
    return listing(f"{key}: {size}" for key, size in amounts.items())
