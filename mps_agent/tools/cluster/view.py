"""Takes one look at a cluster's groups, with as few requests as it can."""

import asyncio
from collections.abc import Collection, Sequence
from urllib.parse import urlencode

from msgspec import Struct
from msgspec.structs import replace

from mps_agent.k8s.api import Api, ApiError, namespaced, pod_path
from mps_agent.k8s.pod import Pod
from mps_agent.model.codes import Code
from mps_agent.model.errors import AgentError
from mps_agent.model.parsing import could_be_a_gpu
from mps_agent.model.settings import ClusterSettings
from mps_agent.model.status import GroupStatus
from mps_agent.node.client import Problem, ask_nodes, problems_of
from mps_agent.node.replies import (
    MAX_OWN_PODS,
    OFFERS_ROUTE,
    OWN_ROUTE,
    OWNERS_SERVICE,
    STATUS_ROUTE,
    NodeGroups,
    Offers,
    OwnGroups,
)
from mps_agent.sources.kai import reservations
from mps_agent.sources.kai.sharing import is_ours
from mps_agent.tools.cluster.groups import (
    GpuNotShared,
    NoSuchGroup,
    Replies,
    find_group,
    is_called,
    join,
    knows_tenants,
    split_name,
)
from mps_agent.tools.cluster.install import USUAL_NAMESPACE, Install, find_install, read_revisions

FEW_NODES = 8  # up to this many, a list for each is cheaper than one of the whole cluster


class Forbidden(AgentError):
    """The user may not list the pods by which groups are found."""


class ClusterView(Struct, frozen=True):
    groups: list[GroupStatus]
    problems: list[Problem]
    install: Install

    @property
    def nodes(self) -> set[str]:
        return {group.node or "" for group in self.groups} | self.install.node_services().keys()


class Cluster:
    """The cluster that the settings name. Use it within one event loop."""

    def __init__(self, settings: ClusterSettings) -> None:
        self.api = Api(settings.kubeconfig, settings.context)
        self._settings = settings

    async def look(self, name: str | None = None, only_node: str | None = None) -> ClusterView:
        """Return every group, or those of one node, or only the one that the name means."""
        install, reserving = await self.agent_pods()
        nodes = {only_node} if only_node else nodes_of(install, reserving)
        if name is not None:
            nodes = await self._likely_nodes(name, nodes, reserving) or nodes
        reserving = [pod for pod in reserving if pod.spec.node_name in nodes]
        queries: dict[str, dict[str, str]] = {node: {} for node in nodes if node}
        replies = await ask_nodes(
            self.api, install.node_services(), STATUS_ROUTE, NodeGroups, queries
        )
        problems = problems_of(replies)
        try:
            install = replace(install, revisions=await read_revisions(self.api, install))
        except ApiError as error:
            message = f"cannot tell which agents are outdated: {error}"
            problems.append(
                Problem(Code.FORBIDDEN if error.status == 403 else Code.UNKNOWN, message)
            )
        holders = await self._holders(reserving, replies)
        said = reservations.describe(reserving, holders, self._settings.group_label)
        groups = join(list(zip(reserving, said, strict=True)), replies, install)
        if name is not None:
            groups = [_find(groups, name, replies, install)]
            problems = [p for p in problems if not p.nodes or groups[0].node in p.nodes]
        return ClusterView(groups, problems, install)

    async def own_groups(self, pods: Sequence[Pod]) -> OwnGroups:
        """Ask about these pods with no more than their owner's rights. Raises ApiError."""
        named = [f"{pod.spec.node_name}/{pod.metadata.uid}" for pod in pods]
        groups, silent = [], set()
        for start in range(0, len(named), MAX_OWN_PODS):
            query = urlencode({"pod": named[start : start + MAX_OWN_PODS]}, doseq=True)
            reply = await self.api.call("GET", f"{self._for_owners}{OWN_ROUTE}?{query}", OwnGroups)
            groups += reply.groups
            silent.update(reply.silent_nodes)
        return OwnGroups(groups, sorted(silent))

    async def offers(self) -> Offers:
        return await self.api.call("GET", self._for_owners + OFFERS_ROUTE, Offers)

    @property
    def _for_owners(self) -> str:
        namespace = self._settings.agent_namespace or USUAL_NAMESPACE
        return namespaced("/api/v1", namespace, "services", OWNERS_SERVICE) + "/proxy"

    async def install(self) -> Install:
        return await find_install(self.api, self._settings.agent_namespace)

    async def agent_pods(self) -> tuple[Install, list[Pod]]:
        """Return the chart's pods, and KAI's reservations."""
        settings = self._settings
        path = pod_path(settings.kai_namespace)
        try:
            install, reserving = await asyncio.gather(
                self.install(),
                self.api.list_pods(path, labelSelector=settings.group_label, resourceVersion="0"),
            )
        except ApiError as error:
            if error.status != 403:
                raise
            raise Forbidden(
                f"{error}",
                "Ask for the chart's viewer role. Without it, `kubectl mps status -n NAMESPACE` "
                "and `doctor -n NAMESPACE POD` still show your own pods.",
            ) from error
        return install, reserving.items

    async def _likely_nodes(
        self, name: str, nodes: Collection[str], reserving: Sequence[Pod]
    ) -> set[str]:
        """Return the nodes that a name points to, if any, so that no other can delay the answer."""
        first, last = split_name(name)
        if first:
            pod = await self.api.get_pod(first, last)
            return {first, pod.spec.node_name if pod else first}.intersection(nodes)
        said = reservations.describe(reserving, (), self._settings.group_label)
        return {group.node or "" for group in said if is_called(group, name)}

    async def _holders(self, reserving: Sequence[Pod], replies: Replies) -> list[Pod]:
        """List the pods of those reservations whose tenants no node has listed."""
        label = self._settings.group_label
        unlisted = [
            pod
            for pod in reserving
            if not knows_tenants(replies.get(pod.spec.node_name), pod.metadata.labels[label])
        ]
        nodes = {pod.spec.node_name for pod in unlisted}
        # No selector finds the labels of a pod with several GPUs. Those matter most where they
        # keep an old reservation alive, so the nodes that have one are always read whole.
        queries = []
        if len(nodes) > FEW_NODES:
            queries.append({"labelSelector": label})
            nodes = {pod.spec.node_name for pod in unlisted if not is_ours(pod)}
        queries += [{"fieldSelector": f"spec.nodeName={node}"} for node in nodes]
        lists = await asyncio.gather(
            *(self.api.list_pods(resourceVersion="0", **query) for query in queries)
        )
        return list({pod.metadata.uid: pod for each in lists for pod in each.items}.values())


def _find(
    groups: Sequence[GroupStatus], name: str, replies: Replies, install: Install
) -> GroupStatus:
    try:
        return find_group(groups, name)
    except NoSuchGroup:
        node, last = split_name(name)
        has_answered = node in replies and replies[node].content
        if has_answered and could_be_a_gpu(last) and all(at != node for at, _ in install.agents()):
            raise GpuNotShared(
                f"no pod shares {last} on {node}, and it waits for no reset, so it has no group."
            ) from None
        raise


def nodes_of(install: Install, reserving: Sequence[Pod]) -> set[str]:
    """Name the nodes that have an agent or a node service."""
    pods = [*reserving, *install.agents().values(), *install.node_services().values()]
    return {pod.spec.node_name for pod in pods}
