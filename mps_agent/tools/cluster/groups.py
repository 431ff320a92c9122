"""Joins what nodes and pods say into groups, and finds one by name. It does no I/O.

A node service reads the agent's heartbeat, and an annotation stays as it is when its agent hangs.
So only a node service can make a group `ready`.
"""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from mps_agent.k8s.pod import Pod
from mps_agent.model.codes import Code, Reason, ViolationKind
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.paths import abbreviates, check_group_name
from mps_agent.model.status import GroupStatus, State
from mps_agent.model.text import listing
from mps_agent.node.client import NodeReply
from mps_agent.node.replies import NodeGroups
from mps_agent.tools.cluster.install import Install, component_of

Replies = Mapping[str, NodeReply[NodeGroups]]
_NOT_A_TENANT = ViolationKind.NOT_A_TENANT
_NOT_LISTED = Code.NOT_REPORTED.reason("the node service does not list it")


def join(
    reserved: Sequence[tuple[Pod, GroupStatus]], replies: Replies, install: Install
) -> list[GroupStatus]:
    """Return the groups of the nodes that were asked. `reserved` has what each reservation says."""
    live = {
        (node, group.name): replace(group, node=node, live=True)
        for node, reply in replies.items()
        if reply.content
        for group in reply.content.groups
    }
    groups = []
    for pod, said in reserved:
        node = pod.spec.node_name
        status = _reserved(said, live.pop((node, said.name), None), replies.get(node))
        groups.append(_with_agent(status, pod, install) if said.source else status)
    groups += _of_daemon_sets(list(live.values()), replies, install)
    # The length comes first so that gpu2 is before gpu10.
    return sorted(groups, key=lambda group: (group.node or "", len(group.name), group.name))


def knows_tenants(reply: NodeReply[NodeGroups] | None, name: str) -> bool:
    """Say whether a node has listed a group's tenants, so that the API server need not."""
    groups = reply.content.groups if reply and reply.content else ()
    return any(group.name == name and _has_tenants(group) for group in groups)


def _has_tenants(group: GroupStatus) -> bool:
    return bool(group.tenants_known) and group.state is not State.UNSUPERVISED


def _reserved(
    said: GroupStatus, live: GroupStatus | None, reply: NodeReply[NodeGroups] | None
) -> GroupStatus:
    problem = reply.problem if reply else None
    # The node may still have the files of an earlier agent, which matter only for its MPS pods.
    has_no_agent = said.reason_code in (Code.RESERVATION_WITHOUT_MPS, Code.RESERVATION_LOST)
    if live is None or (has_no_agent and not live.present_violations):
        said = replace(said, live=False)
        return _unknown(said, problem) if said.state is State.READY else said
    tenants = live.tenants if _has_tenants(live) else said.tenants
    gpu = live.gpu if live.gpu.uuid else said.gpu
    return replace(live, reservation=said.reservation, closed=said.closed, tenants=tenants, gpu=gpu)


def _of_daemon_sets(
    live: Sequence[GroupStatus], replies: Replies, install: Install
) -> Iterator[GroupStatus]:
    """Yield the groups without a reservation, and one with no name for an agent not heard of."""
    agents = {key: pod for key, pod in install.agents().items() if key[0] in replies}
    unheard = dict(agents)
    for group in live:
        node = group.node or ""
        # A group whose status is missing or unreadable does not name its source.
        source = group.source or next((s for at, s in agents if at == node), "")
        if group.awaits_successor and group.state is not State.UNSUPERVISED:
            unheard.pop((node, source), None)
            yield replace(group, agent_pod=group.replaced_pod)
        elif pod := agents.get((node, source)):
            unheard.pop((node, source), None)
            yield _with_agent(replace(group, source=source), pod, install)
        elif not _is_about_to_be_swept(group):
            yield group
    for (node, _), pod in unheard.items():
        group = GroupStatus(
            name="", state=State.UNKNOWN, source=component_of(pod), node=node, live=False
        )
        yield _with_agent(_unknown(group, replies[node].problem), pod, install)


def _is_about_to_be_swept(group: GroupStatus) -> bool:
    """Say whether a group without a reservation is KAI's, and has neither an agent nor MPS pods."""
    is_dead = group.state is State.UNSUPERVISED and not group.present_violations
    return is_dead and group.source in (None, "reserve")


def _unknown(group: GroupStatus, problem: Reason | None) -> GroupStatus:
    return group.because(State.UNKNOWN, problem or _NOT_LISTED)


def _with_agent(group: GroupStatus, pod: Pod, install: Install) -> GroupStatus:
    return replace(group, agent_pod=str(pod), outdated=install.outdated(pod))


class NoSuchGroup(UsageError):
    """A name means none of the present groups."""


class GpuNotShared(NoSuchGroup):
    """A name means a GPU of a KAI node that has neither a group nor a mark to clear."""


class GroupsUnknown(AgentError):
    """A name means none of the known groups, but some node's are unknown."""


class SeveralGroups(UsageError):
    """A name means more than one group, as that of a pod with several GPUs does."""

    def __init__(self, name: str, groups: Sequence[GroupStatus]) -> None:
        super().__init__(
            f"{name} could be any of {listing(group.full_name for group in groups)}",
            "Name one of them, or its GPU's UUID.",
        )
        self.groups = groups


def split_name(name: str) -> tuple[str, str]:
    """Return a name's node or namespace, which may be empty, and its group or pod."""
    first, slash, last = name.rpartition("/")
    if not slash:
        return "", check_group_name(name)
    if "/" in first or not (first.strip(".") and last.strip(".")):
        raise UsageError(f"{name!r} is not a GROUP, NODE/GROUP, GPU UUID or NAMESPACE/POD.")
    return first, last


def find_group(groups: Sequence[GroupStatus], name: str) -> GroupStatus:
    """Return the group that [NODE/]GROUP, [NODE/]UUID or NAMESPACE/POD means."""
    node, last = split_name(name)
    # A dead group and the mark that waits for a reset can have the same GPU.
    found = [group for group in groups if name in (group.name, group.full_name)]
    found = found or [group for group in groups if is_called(group, name)]
    if len(found) > 1:
        raise SeveralGroups(name, found)
    unlisted = [group for group in groups if not group.name]
    if found and unlisted and name == found[0].name and not found[0].reservation:
        raise UsageError(
            f"{name} could be {found[0].full_name}, or on {listing(g.node for g in unlisted)}, "
            "whose groups are unknown",
            "Name it as NODE/GROUP.",
        )
    if found:
        return found[0]
    if on_node := [group for group in unlisted if group.node == node]:
        return replace(on_node[0], name=check_group_name(last))
    if unlisted:
        raise GroupsUnknown(
            f"cannot tell which group {name} is, since those of "
            f"{listing(group.node for group in unlisted)} are unknown: {unlisted[0].explanation}"
        )
    cure = " For a pod that has none, `doctor --cluster` says why." if node else ""
    raise NoSuchGroup(f"there is no group {name}", f"`kubectl mps status` lists them.{cure}")


def is_called(group: GroupStatus, name: str) -> bool:
    pods = [f"{tenant.namespace}/{tenant.name}" for tenant in group.tenants]
    pods += [f"{v.namespace}/{v.pod}" for v in group.violations if v.kind == _NOT_A_TENANT]
    if name in (group.name, group.reservation, *pods):
        return True
    last = name.removeprefix(f"{group.node}/")
    uuid = group.gpu.uuid or ""
    return last.lower() == uuid.lower() or abbreviates(last, group.name) or abbreviates(last, uuid)
