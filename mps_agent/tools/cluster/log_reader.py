"""This module reads a group's MPS log through its node service, for `logs --cluster`."""

import asyncio

from mps_agent.model.errors import AgentError
from mps_agent.model.settings import ClusterSettings
from mps_agent.node.replies import LOG_ROUTE, NodeLog
from mps_agent.tools.cluster.nodes import ask_nodes, problems_of
from mps_agent.tools.cluster.view import Cluster


class RemoteTranscript:
    """This yields each line of a group's log once, as `Transcript` does on the node."""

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
