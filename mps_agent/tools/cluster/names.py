"""This module finds the one group that a name means in a cluster. It does no I/O."""

from collections.abc import Sequence

from msgspec.structs import replace

from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.paths import check_group_name
from mps_agent.model.status import GroupStatus
from mps_agent.model.text import listing


class NoSuchGroup(UsageError):
    """A name means none of the present groups."""


class GroupsUnknown(AgentError):
    """A name means none of the known groups, but some node's are unknown."""


def split_name(name: str) -> tuple[str, str]:
    """Return a name's node or namespace, which may be empty, and its group or pod."""
    first, slash, last = name.rpartition("/")
    if not slash:
        return "", check_group_name(name)
    if "/" in first or not (first.strip(".") and last.strip(".")):
        raise UsageError(f"{name!r} is not a GROUP, NODE/GROUP, GPU UUID or NAMESPACE/POD.")
    return first, last


def find_group(groups: Sequence[GroupStatus], name: str) -> GroupStatus:
    """Return the group that GROUP, NODE/GROUP, a GPU's UUID or NAMESPACE/POD means."""
    node, last = split_name(name)
    found = [group for group in groups if _is_called(group, name)]
    if len(found) > 1:
        raise UsageError(
            f"{name} could be any of {listing(group.full_name for group in found)}. "
            "Name one of them, or its GPU's UUID."
        )
    unlisted = [group for group in groups if not group.name]
    if found and unlisted and name == found[0].name and not found[0].reservation:
        raise UsageError(
            f"{name} could be {found[0].full_name}, or on {listing(g.node for g in unlisted)}, "
            "whose groups are unknown. Name it as NODE/GROUP."
        )
    if found:
        return found[0]
    if on_node := [group for group in unlisted if group.node == node]:
        return replace(on_node[0], name=check_group_name(last))
    if unlisted:
        raise GroupsUnknown(
            f"cannot tell which group {name} is, since those of "
            f"{listing(group.node for group in unlisted)} are unknown: {unlisted[0].reason}"
        )
    cure = " For a pod that has none, `doctor --cluster` says why." if node else ""
    raise NoSuchGroup(f"there is no group {name}. `mps-agent status --cluster` lists them.{cure}")


def _is_called(group: GroupStatus, name: str) -> bool:
    pods = (f"{tenant.namespace}/{tenant.name}" for tenant in group.tenants)
    own = (group.name, group.full_name, group.reservation)
    return name in own or name in pods or name.lower() == (group.gpu.uuid or "").lower()
