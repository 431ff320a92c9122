"""Shows one namespace's shares, to a user who may have no rights beyond it.

Pods, claims and Events are that user's own. Present use comes from `node/owners.py`. Without
that, the Events say what has been.
"""

import asyncio
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from mps_agent.k8s import names
from mps_agent.k8s.api import Api, ApiError, namespaced, pod_path
from mps_agent.k8s.pod import Pod, PodEvent
from mps_agent.k8s.pod_events import warnings
from mps_agent.model.codes import Code, ViolationKind
from mps_agent.model.errors import UsageError
from mps_agent.model.events import event_reason, violation_code
from mps_agent.model.limits import Limits
from mps_agent.model.status import VERSION, State, total
from mps_agent.model.text import listing
from mps_agent.node.replies import OwnGroups
from mps_agent.sources.dra.claims import API, Claim, claim_names, holders
from mps_agent.sources.kai.request import sharing_keys
from mps_agent.sources.kai.sharing import asked_for_mps, stamped_share
from mps_agent.tools.cluster.view import Cluster

_KINDS = {event_reason(violation_code(kind)): kind.value for kind in ViolationKind}
_KINDS[event_reason(Code.TAKES_BOOKED_MEMORY)] = ViolationKind.OVER_SHARE.value
_AT_LIMIT = event_reason(Code.AT_LIMIT)


class PodViolation(Struct, frozen=True):
    """A violation that a node sees now, or one that an Event told of at `reported_at`."""

    kind: str
    message: str
    reported_at: str | None = None


class PodShare(Struct, frozen=True):
    """One pod's share. None is unknown."""

    name: str
    phase: str
    node: str | None
    share: Limits | None
    asked: str  # its request, in its own words
    memory_mib: int | None = None  # in use
    sm_percent: int | None = None
    violations: Sequence[PodViolation] = ()
    at_limit: PodViolation | None = None


class NamespaceView(Struct, frozen=True):
    """What `status -n` shows. `notes` say what could not be found out."""

    version: int
    namespace: str
    pods: list[PodShare]
    notes: list[str]


async def look_at_namespace(cluster: Cluster, namespace: str, name: str | None) -> NamespaceView:
    api = cluster.api
    query = {"fieldSelector": f"metadata.name={name}"} if name else {}
    pods = (await api.list_pods(pod_path(namespace), **query)).items
    if name and not pods:
        raise UsageError(f"namespace {namespace} has no pod {name}", "Check the spelling, and -n.")
    notes: list[str] = []
    pods = [pod for pod in pods if name or not pod.finished]
    claims, events, live = await asyncio.gather(
        _claims(api, namespace, pods, notes),
        _events(api, namespace, notes),
        _live(cluster, pods, notes),
    )
    shares = (_describe(pod, claims, events, live) for pod in pods)
    return NamespaceView(VERSION, namespace, [each for each in shares if each], sorted(notes))


async def _claims(
    api: Api, namespace: str, pods: Sequence[Pod], notes: list[str]
) -> dict[str, Claim]:
    try:
        if any(map(claim_names, pods)):
            found = await api.list_all(namespaced(API, namespace, "resourceclaims"), Claim)
            return {claim.metadata.name: claim for claim in found.items}
    except ApiError as error:
        notes.append(f"Could not read the claims, so their shares are unknown: {error}")
    return {}


async def _events(api: Api, namespace: str, notes: list[str]) -> list[PodEvent]:
    try:
        return await warnings(api, namespace)
    except ApiError as error:
        notes.append(f"Could not read the Events, which tell of violations: {error}")
        return []


async def _live(cluster: Cluster, pods: Sequence[Pod], notes: list[str]) -> OwnGroups:
    bound = [pod for pod in pods if pod.spec.node_name and _may_share(pod)]
    try:
        live = await cluster.own_groups(bound)
    except ApiError as error:
        notes.append(f"Present use is unknown, so violations are from past Events: {error}")
        return OwnGroups([], [pod.spec.node_name for pod in bound])
    if live.silent_nodes:
        notes.append(f"Present use is unknown on {listing(live.silent_nodes)}.")
    return live


def _may_share(pod: Pod) -> bool:
    """The device plugin's resource can have any name, so only its node can rule one out."""
    return any(_requests(pod)) or any(
        "/" in r for c in pod.all_containers for r in c.resources.limits
    )


def _describe(
    pod: Pod, claims: Mapping[str, Claim], events: Sequence[PodEvent], live: OwnGroups
) -> PodShare | None:
    """Return a pod's row, or None if the pod has nothing to do with a shared GPU."""
    own_claims = {own: claims[name] for own, name in claim_names(pod).items() if name in claims}
    who = pod.metadata.namespace, pod.metadata.name
    supervised = (group for group in live.groups if group.state is not State.UNSUPERVISED)
    tenants = [t for group in supervised for t in group.tenants if (t.namespace, t.name) == who]
    asked = listing(_requests(pod))
    if not (asked or tenants):
        return None
    latest = {e.reason: e for e in events if e.involved_object.uid == pod.metadata.uid}
    told = {
        reason: PodViolation(_KINDS.get(reason, "at_limit"), e.message, e.last_timestamp)
        for reason, e in latest.items()
    }
    present = (v for g in live.groups for v in g.present_violations if (v.namespace, v.pod) == who)
    violations = [PodViolation(each.kind, str(each)) for each in present]
    if pod.spec.node_name in live.silent_nodes:
        violations = [report for reason, report in told.items() if reason in _KINDS]
    stuck = [*pod.cannot_start_again]
    violations += [
        PodViolation("container_waits", f"container {n} cannot start: {m}") for n, _, m in stuck
    ]
    # Containers that use the same claim have one share together.
    shares = {t.claim or n: t.share for n, t in enumerate(tenants)}.values() or _claimed(
        pod, own_claims
    )
    return PodShare(
        pod.metadata.name,
        stuck[0][1] if stuck else pod.status.phase,
        pod.spec.node_name or None,
        _sum(list(shares)) if shares else stamped_share(pod),
        asked,
        total(each.memory_mib for each in tenants) if tenants else None,
        total(each.sm_percent for each in tenants) if tenants else None,
        violations,
        told.get(_AT_LIMIT),
    )


def _requests(pod: Pod) -> Iterator[str]:
    annotations = pod.metadata.annotations
    yield from (f"{key}={annotations[key]}" for key in sharing_keys(annotations)[:1])
    if sharing_keys(annotations) and not asked_for_mps(pod):
        yield "without MPS"
    yield from (f"claim {each.name}" for each in pod.spec.resource_claims)
    for container in pod.spec.containers:
        for resource, units in container.resources.limits.items():
            if resource.startswith(f"{names.DRIVER}/") or resource == "nvidia.com/gpu.shared":
                yield f"{resource}={units}"


def _claimed(pod: Pod, claims: Mapping[str, Claim]) -> list[Limits]:
    """Return what the scheduler has allocated. Only the agent knows threads that were left out."""
    results = {name: result for _, name, result in holders(pod, claims)}
    return [Limits(each.memory_mib or None, each.threads or None) for each in results.values()]


def _sum(shares: Sequence[Limits]) -> Limits:
    threads = shares[0].thread_percentage if len(shares) == 1 else None
    return Limits(total(each.memory_mib for each in shares), threads)
