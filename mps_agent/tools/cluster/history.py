"""Reads events and MPS logs through the node services."""

import asyncio
from collections.abc import Mapping

from msgspec.structs import replace

from mps_agent.k8s.api import ApiError
from mps_agent.model.codes import Code
from mps_agent.model.errors import AgentError
from mps_agent.model.events import Event
from mps_agent.model.paths import abbreviates
from mps_agent.model.settings import ClusterSettings
from mps_agent.model.status import GroupStatus
from mps_agent.node.client import Problem, ask_nodes, problems_of
from mps_agent.node.replies import EVENTS_ROUTE, LOG_ROUTE, NodeEvents, NodeLog
from mps_agent.tools.cluster.groups import GroupsUnknown, NoSuchGroup, SeveralGroups
from mps_agent.tools.cluster.install import Install
from mps_agent.tools.cluster.view import Cluster, nodes_of

OVERLAP = 60.0  # a node's agents do not write their events in the order of their times


async def read_events(
    cluster: Cluster, install: Install, queries: Mapping[str, Mapping[str, str]]
) -> tuple[list[Event], list[Problem]]:
    """Return the events that each node in `queries` has for its query."""
    services = install.node_services()
    replies = await ask_nodes(cluster.api, services, EVENTS_ROUTE, NodeEvents, queries)
    events = []
    problems = problems_of(replies)
    for node, reply in replies.items():
        if reply.content:
            events += [replace(event, node=node) for event in reply.content.events]
            problems += [
                Problem(Code.HISTORY_UNREADABLE, p, [node]) for p in reply.content.problems
            ]
    return events, problems


class EventReader:
    """The reader gives the events of one name or of all, and on later calls only the recent ones.

    A name that means no present group is looked for in the events, which outlast groups and pods.
    """

    def __init__(self, settings: ClusterSettings, name: str | None, since: float) -> None:
        self._runner = asyncio.Runner()
        self._cluster = Cluster(settings)
        self._name = name
        self._since = since
        self._latest: dict[str, float] = {}  # by node, and by that node's clock
        self._group: GroupStatus | None = None
        self._missing: AgentError | None = None
        self._has_read = False
        if name is not None:
            try:
                (self._group,) = self._runner.run(self._cluster.look(name)).groups
            except (NoSuchGroup, GroupsUnknown) as error:
                self._missing = error
            except SeveralGroups as error:
                if "/" not in name:
                    raise
                self._missing = error  # a pod with several GPUs, which its events name

    def read(self) -> tuple[list[Event], list[str]]:
        try:
            found, problems = self._runner.run(self._read())
        except ApiError as error:
            return [], [str(error)]
        if self._missing:
            found = [event for event in found if _is_about(event, self._name or "")]
            exists = isinstance(self._missing, SeveralGroups)
            if not (exists or found or problems or self._has_read):
                raise self._missing
        self._has_read = True
        return found, [str(problem) for problem in problems]

    async def _read(self) -> tuple[list[Event], list[Problem]]:
        group = self._group
        # Reservations only show which nodes lack a node service, so once is enough.
        if self._has_read or group:
            install = await self._cluster.install()
        else:
            install, reserving = await self._cluster.agent_pods()
            self._latest = dict.fromkeys(nodes_of(install, reserving) - {""}, 0.0)
        nodes = {group.node or ""} if group else nodes_of(install, ()) | self._latest.keys()
        only = {"group": group.name} if group else {}
        # A name is unknown only if the whole history lacks it, so the first look reads it all.
        least = 0 if self._missing and not self._has_read else self._since
        queries = {
            node: only | {"since": str(max(least, self._latest.get(node, 0) - OVERLAP))}
            for node in nodes
        }
        found, problems = await read_events(self._cluster, install, queries)
        for event in found:
            node = event.node or ""
            self._latest[node] = max(self._latest.get(node, 0), event.time.timestamp())
        if not nodes:
            message = "no node service was found"
            problems.append(Problem(Code.NO_NODE_SERVICE, message))
        return found, problems


def _is_about(event: Event, name: str) -> bool:
    group = name.removeprefix(f"{event.node}/")
    return name in event.pods or group == event.group or abbreviates(group, event.group)


class RemoteTranscript:
    """Yields each line of a group's log once, as `Transcript` does on the node."""

    def __init__(self, settings: ClusterSettings, name: str, raw: bool) -> None:
        self._runner = asyncio.Runner()
        self._cluster = Cluster(settings)
        view = self._runner.run(self._cluster.look(name))
        (group,) = view.groups
        self._node = group.node or ""
        self._services = view.install.node_services()
        self._query = {"group": group.name} | ({"raw": "true"} if raw else {})

    def news(self) -> list[str]:
        queries = {self._node: self._query}
        asking = ask_nodes(self._cluster.api, self._services, LOG_ROUTE, NodeLog, queries)
        replies = self._runner.run(asking)
        if (log := replies[self._node].content) is None:
            raise AgentError(f"cannot read the log on {problems_of(replies)[0]}")
        self._query["position"] = log.position
        return log.lines

    history = news  # without a position, the first request gets it all
