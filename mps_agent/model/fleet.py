"""Adds up many groups: their states, and how well their memory is used."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct

from mps_agent.model.status import (
    NODE_SERVICE,
    GroupStatus,
    State,
    TenantStatus,
    booked_mib,
    bookings,
    total,
)
from mps_agent.model.text import count


def has_problem(group: GroupStatus) -> bool:
    """Say whether a group needs someone's attention. An outdated agent alone does not."""
    return group.state is not State.READY or bool(group.present_violations)


class Totals(Struct, frozen=True):
    """These count all groups that were looked at, also those that `--problems` leaves out."""

    nodes: int
    states: dict[str, int]
    pods: int
    violations: int
    outdated: int

    @classmethod
    def of(cls, groups: Sequence[GroupStatus]) -> "Totals":
        states = Counter(group.state for group in groups)
        return cls(
            len({group.node for group in groups}),
            {state.value: states[state] for state in State if states[state]},
            len({(each.namespace, each.name) for group in groups for each in group.tenants}),
            sum(len(group.present_violations) for group in groups),
            sum(bool(group.outdated) for group in groups),
        )

    def __str__(self) -> str:
        groups = count(sum(self.states.values()), "group")
        states = ", ".join(f"{number} {state}" for state, number in self.states.items())
        states = states or "no GPU is shared now"
        outdated = f", {self.outdated} outdated" if self.outdated else ""
        return (
            f"{groups} on {count(self.nodes, 'node')}: {states}. "
            f"{count(self.pods, 'pod')}, {count(self.violations, 'violation')}{outdated}."
        )


class ModelCapacity(Struct, frozen=True):
    """The memory of all GPUs of one model and size."""

    model: str
    gpus: int
    total_mib: int
    booked_mib: int
    used_mib: int | None
    gpus_needed: int  # how many of them the booked shares would fit on


class NamespaceCapacity(Struct, frozen=True):
    namespace: str
    pods: int
    booked_mib: int
    used_mib: int | None


class Capacity(Struct, frozen=True):
    """What `capacity` shows. It leaves out the groups that are named in `unknown`."""

    version: int
    models: list[ModelCapacity]
    namespaces: list[NamespaceCapacity]
    unknown: list[str]


def capacity(groups: Iterable[GroupStatus]) -> Capacity:
    by_model = defaultdict(list)
    by_namespace: dict[str, list[TenantStatus]] = defaultdict(list)
    unknown = []
    for group in (each for each in groups if each.source != NODE_SERVICE):
        is_current = group.live and group.tenants_known and group.state is not State.UNSUPERVISED
        if not (is_current and group.gpu.memory_mib):
            unknown.append(group.full_name)
            continue
        by_model[group.gpu.name or "unnamed", group.gpu.memory_mib].append(group)
        for tenant in group.tenants:
            by_namespace[tenant.namespace].append(tenant)
    models = [_of_model(*key, own) for key, own in sorted(by_model.items())]
    namespaces = [
        NamespaceCapacity(
            name, len({t.name for t in own}), booked_mib(own), total(t.memory_mib for t in own)
        )
        for name, own in sorted(by_namespace.items())
    ]
    return Capacity(1, models, sorted(namespaces, key=lambda each: -each.booked_mib), unknown)


def _of_model(name: str, mib: int, groups: Sequence[GroupStatus]) -> ModelCapacity:
    shares = [share for group in groups for share in bookings(group.tenants)]
    used = total(group.used_mib for group in groups)
    in_use = sum(bool(group.tenants) for group in groups)  # the present placement fits, too
    needed = min(in_use, gpus_needed(shares, mib))
    return ModelCapacity(name, len(groups), len(groups) * mib, sum(shares), used, needed)


def gpus_needed(shares: Iterable[int], gpu_mib: int) -> int:
    """Place each share, largest first, on the fullest GPU that has room, and count the GPUs."""
    rooms: list[int] = []  # ascending
    for share in sorted(filter(None, shares), reverse=True):
        at = bisect.bisect_left(rooms, share)
        room = rooms.pop(at) if at < len(rooms) else gpu_mib
        bisect.insort(rooms, room - share)
    return len(rooms)
