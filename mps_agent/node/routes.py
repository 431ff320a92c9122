"""This module gives `--cluster` a node's status, events and MPS logs.

Anyone who can reach the port can read them, so the command lines of processes are left out.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from mps_agent import __version__
from mps_agent.model.errors import UsageError
from mps_agent.model.events import Event, violation_code
from mps_agent.model.paths import GroupPaths
from mps_agent.model.status import GroupStatus, ViolationKind
from mps_agent.model.text import listing
from mps_agent.mps.log import Transcript
from mps_agent.node.replies import (
    EVENTS_ROUTE,
    HEALTH_ROUTE,
    LOG_ROUTE,
    STATUS_ROUTE,
    NodeEvents,
    NodeLog,
    NodeStatus,
)
from mps_agent.rundir.history import groups_with_history, read_events
from mps_agent.rundir.status import read_all

_VIOLATION_CODES = {violation_code(kind) for kind in ViolationKind}


def routes(root: Path) -> dict[str, Callable[[Mapping[str, str]], bytes]]:
    def status(query: Mapping[str, str]) -> bytes:
        groups = [_public_status(group) for group in read_all(root)]
        return msgspec.json.encode(NodeStatus(groups, __version__))

    def events(query: Mapping[str, str]) -> bytes:
        try:
            since = float(query.get("since", 0))
        except ValueError:
            raise UsageError("`since` must be a time in seconds since 1970.") from None
        only = [GroupPaths(root, query["group"])] if "group" in query else None
        found, problems = read_events(only or groups_with_history(root))
        recent = [_public_event(event) for event in found if event.time.timestamp() >= since]
        return msgspec.json.encode(NodeEvents(recent, problems))

    def log(query: Mapping[str, str]) -> bytes:
        transcript = Transcript(GroupPaths(root, query.get("group", "")), "raw" in query)
        if "position" in query:
            transcript.position = query["position"]
        lines = transcript.news() if "position" in query else transcript.history()
        return msgspec.json.encode(NodeLog(lines, transcript.position))

    return {
        STATUS_ROUTE: status,
        EVENTS_ROUTE: events,
        LOG_ROUTE: log,
        HEALTH_ROUTE: lambda _: b"{}",
    }


def _public_status(status: GroupStatus) -> GroupStatus:
    return replace(
        status,
        clients=[replace(each, command=None) for each in status.clients],
        other_processes=[replace(each, command=None) for each in status.other_processes],
        violations=[
            replace(each, message=_withheld(each.pids)) if each.pids and not each.pod else each
            for each in status.violations
        ],
    )


def _public_event(event: Event) -> Event:
    if event.code in _VIOLATION_CODES and event.pids and not event.pods:
        return replace(event, message=_withheld(event.pids))
    return event


def _withheld(pids: Sequence[int]) -> str:
    """Return what stands for a message about processes outside pods, which may quote them."""
    return f"it concerns pid {listing(pids)}, in no pod; `mps-agent events` on the node has more"
