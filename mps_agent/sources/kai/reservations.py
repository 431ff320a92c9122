"""Judges KAI's groups from outside their agents, by their pods and their files."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from mps_agent.k8s.pod import Pod
from mps_agent.model.codes import Code, Reason
from mps_agent.model.status import GpuStatus, GroupStatus, State, TenantStatus
from mps_agent.model.text import listing
from mps_agent.sources.kai import names
from mps_agent.sources.kai.sharing import (
    Entitlement,
    asked_for_mps,
    ending,
    entitlement,
    gpu_memory,
    groups_of,
    has_crashed,
    is_ours,
    thread_factor,
    thread_rule,
)


def describe(reservations: Sequence[Pod], pods: Iterable[Pod], label: str) -> list[GroupStatus]:
    """Return one group for each reservation, in their order. It may be out of date."""
    holders = defaultdict(list)
    reserving = {pod.metadata.uid for pod in reservations}
    for pod in pods:
        if not pod.finished and pod.metadata.uid not in reserving:
            for group in groups_of(pod.metadata.labels, label):
                holders[group].append(pod)
    named = [(pod.metadata.labels.get(label, ""), pod) for pod in reservations]
    return [_group(name, pod, holders[name]) for name, pod in named]


def _group(name: str, reservation: Pod, holders: Sequence[Pod]) -> GroupStatus:
    annotations = reservation.metadata.annotations
    total = gpu_memory(reservation)
    state, reason = _state(reservation, holders)
    return GroupStatus(
        name=name,
        state=state,
        reason=reason.message,
        reason_code=reason.code,
        cure=reason.cure,
        agent_version=annotations.get(names.VERSION),
        simulated=names.SIMULATED in annotations,
        gpu=GpuStatus(annotations.get(names.GPU_UUID), memory_mib=total),
        tenants=[_tenant(pod, name, reservation) for pod in holders],
        node=reservation.spec.node_name,
        reservation=str(reservation),
        closed=annotations.get(names.CLOSED),
        source="reserve" if is_ours(reservation) else None,
    )


def _tenant(pod: Pod, group: str, reservation: Pod) -> TenantStatus:
    meta = pod.metadata
    granted = Entitlement(asked_for_mps(pod))
    if total := gpu_memory(reservation):
        # A reservation that names no factor goes by the stamp alone.
        factor = thread_factor(reservation) or (
            100 if names.THREADS_STAMP in meta.annotations else 1
        )
        granted = entitlement(pod, group, total, thread_rule(reservation, factor))
    return TenantStatus(
        meta.namespace,
        meta.name,
        meta.uid,
        granted.mps,
        granted.share,
        request_mib=granted.request_mib,
    )


def _state(reservation: Pod, holders: Sequence[Pod]) -> tuple[State, Reason]:
    annotations = reservation.metadata.annotations
    if reservation.finished:
        cure = "mps-agent removes it once an MPS pod needs the GPU. KAI then ends its other pods."
        fate = f"has ended ({ending(reservation)})"
        return State.UNSUPERVISED, Code.RESERVATION_LOST.reason(fate, cure=cure)
    if not is_ours(reservation):
        held = (
            f"it goes when these pods do: {listing(holders, 100)}" if holders else "no pod holds it"
        )
        return State.UNSUPERVISED, Code.RESERVATION_WITHOUT_MPS.reason(
            reservation.metadata.name, held
        )
    if names.STATE not in annotations:
        return State.STARTING, Code.NOT_REPORTED.reason("the reservation has not reported yet")
    if has_crashed(reservation):
        return State.UNSUPERVISED, Code.NO_AGENT.reason(
            "the reservation's container is not running"
        )
    reason = Reason(annotations.get(names.REASON_CODE, ""), annotations.get(names.REASON, ""))
    try:
        return State(annotations[names.STATE]), reason
    except ValueError:
        message = f"unknown state {annotations[names.STATE]}; use a newer mps-agent"
        return State.DEGRADED, Code.UNKNOWN.reason(message)
