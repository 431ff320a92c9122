"""This module says which agents `renew` replaces, and what that costs. It does no I/O."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from msgspec import Struct

from mps_agent.model.reasons import Code
from mps_agent.model.status import GroupStatus
from mps_agent.model.text import count, listing


class Renewal(Struct, frozen=True):
    """A renewal replaces one agent's pod: a reservation, or a DaemonSet's pod."""

    name: str  # NODE/GROUP for a reservation, and otherwise the node
    why: str
    pod: str  # the agent's, as NAMESPACE/NAME
    groups: Sequence[GroupStatus]
    obstacle: str | None = None  # why it is left as it is

    @property
    def is_reservation(self) -> bool:
        return bool(self.groups[0].reservation)

    def __str__(self) -> str:
        tenants = [f"{t.namespace}/{t.name}" for group in self.groups for t in group.tenants]
        if self.obstacle:
            action = f"leave it, since {self.obstacle}"
        elif self.is_reservation:
            action = f"evict {listing(tenants, 60)}" if tenants else "wait for KAI to delete it"
        else:
            action = f"replace {self.pod}"
        return f"{self.name} ({self.why}): {action}"


def plan(groups: Sequence[GroupStatus], pool: Collection[str]) -> Iterator[Renewal]:
    """Yield what is to be renewed. Outside the `pool` of nodes, reservations never get MPS."""
    by_agent = defaultdict(list)
    for group in groups:
        if group.reservation:
            has_no_mps = group.reason_code == Code.RESERVATION_WITHOUT_MPS
            if group.outdated or (has_no_mps and (not pool or group.node in pool)):
                why = f"old {group.outdated}" if group.outdated else "no MPS"
                yield Renewal(group.full_name, why, group.reservation, [group])
        elif group.outdated and group.agent_pod:
            by_agent[group.agent_pod].append(group)
    for pod, own in by_agent.items():
        yield Renewal(own[0].node or "", f"old {own[0].outdated}", pod, own, _in_use(own))


def _in_use(groups: Sequence[GroupStatus]) -> str | None:
    """Say why replacing a node's agent could end a client."""
    if not all(group.live and group.tenants_known for group in groups):
        return "its tenants are unknown"
    if tenants := sum(len(group.tenants) for group in groups):
        return f"it has {count(tenants, 'tenant')}. Drain the node first"
    if clients := sum(len(group.clients) for group in groups):
        return f"it has {count(clients, 'client')}"
    return None
