"""Answers engineers who have rights only in their own namespace.

They reach any one node service through the API server, which passes on no credentials. So a pod's
UID stands for the right to see it, since only those who may read a pod know that. Nothing is
written or watched for this, and a question costs two requests for each node that it names.
"""

import asyncio
import math
import re
from collections import defaultdict
from collections.abc import Collection

import msgspec
from aiohttp import web
from msgspec.structs import replace

from mps_agent.k8s import names
from mps_agent.k8s.api import Api, ApiError, pod_path
from mps_agent.k8s.nodes import Node
from mps_agent.k8s.watch import PodWatch
from mps_agent.linux.clock import clock
from mps_agent.model.status import GroupStatus
from mps_agent.node.client import ask_nodes
from mps_agent.node.replies import (
    MAX_OWN_PODS,
    OWN_ROUTE,
    STATUS_ROUTE,
    NodeGroups,
    Offer,
    Offers,
    OwnGroups,
)
from mps_agent.service import http

OFFERS_KEPT_FOR = 600.0  # finding them takes a request for each node
INCOMPLETE_KEPT_FOR = 20.0
DEADLINE = 3.0  # for a node, so that the asker still gets the others' answers
_POD = re.compile(r"([a-z0-9][-.a-z0-9]{0,252})/([-0-9a-f]{32,36})")
_MEMORY_LABEL, _MODEL_LABEL = "nvidia.com/gpu.memory", "nvidia.com/gpu.product"


class OwnShares:
    def __init__(self, api: Api, watch: PodWatch, own_uid: str, lists_nodes: bool) -> None:
        self._api = api
        self._watch = watch
        self._own_uid = own_uid
        self._lists_nodes = lists_nodes  # KAI's GPUs have no group until they are shared
        self._turn = asyncio.Lock()  # so that no caller can multiply the API server's load
        self._offers = -math.inf, Offers([])  # with when they are too old

    async def answer(self, request: web.Request) -> web.Response:
        pods = [_POD.fullmatch(each) for each in request.query.getall("pod", [])]
        if len(pods) > MAX_OWN_PODS or None in pods:
            raise web.HTTPBadRequest(text=f"give up to {MAX_OWN_PODS} pods, each as pod=NODE/UID")
        uids = defaultdict(set)
        for pod in filter(None, pods):
            uids[pod[1]].add(pod[2])
        try:
            async with self._turn:
                with http.busy(request):
                    is_own = request.path == OWN_ROUTE
                    reply = await (self._own_groups(uids) if is_own else self._all_offers())
        except ApiError as error:
            raise web.HTTPServiceUnavailable(text=str(error)) from None
        return web.Response(body=msgspec.json.encode(reply), content_type="application/json")

    async def _own_groups(self, uids: dict[str, set[str]]) -> OwnGroups:
        by_node = await self._ask(uids.keys()) if uids else {}
        seen = (
            replace(group.as_seen_by(uids[node]), node=node, live=True)
            for node, groups in by_node.items()
            for group in groups or ()
        )
        silent = [node for node in uids if by_node.get(node) is None]
        return OwnGroups([each for each in seen if each.tenants or each.violations], silent)

    async def _all_offers(self) -> Offers:
        if clock() > self._offers[0]:
            by_node = await self._ask(None)
            found = {_offer(group) for groups in by_node.values() for group in groups or ()}
            if self._lists_nodes:
                query = {"labelSelector": _MEMORY_LABEL, "resourceVersion": "0"}
                nodes = (await self._api.list_all("/api/v1/nodes", Node, **query)).items
                has_agent = {n for n, own in by_node.items() if any(map(_offer, own or ()))}
                kai_nodes = by_node.keys() - has_agent
                found |= {_offer_of_kai(each) for each in nodes if each.metadata.name in kai_nodes}
            silent = sum(groups is None for groups in by_node.values())
            offers = Offers(sorted(filter(None, found)), silent)
            kept_for = OFFERS_KEPT_FOR if offers.offers and not silent else INCOMPLETE_KEPT_FOR
            self._offers = clock() + kept_for, offers
        return self._offers[1]

    async def _ask(self, nodes: Collection[str] | None) -> dict[str, list[GroupStatus] | None]:
        """Return the groups of these nodes, or of all. None is a node that does not answer."""
        if not (own := self._watch.pods.get(self._own_uid)):
            raise ApiError("this node service has not seen its own pod yet")
        path = pod_path(own.metadata.namespace)
        query = {"labelSelector": f"{names.CHART_SELECTOR},{names.COMPONENT}=node"}
        places = [{"fieldSelector": f"spec.nodeName={node}"} for node in nodes or ()] or [{}]
        lists = await asyncio.gather(
            *(self._api.list_pods(path, resourceVersion="0", **query, **each) for each in places)
        )
        services = {pod.spec.node_name: pod for each in lists for pod in each.items}
        queries: dict[str, dict[str, str]] = {node: {} for node in services}
        replies = await ask_nodes(self._api, services, STATUS_ROUTE, NodeGroups, queries, DEADLINE)
        return {
            node: each.content.groups if each.content else None for node, each in replies.items()
        }


def _offer(group: GroupStatus) -> Offer | None:
    ask_by = f"a claim of the class {names.DRIVER}" if group.source == "dra" else group.units
    gpu = group.gpu
    return (
        Offer(gpu.name, gpu.memory_mib, ask_by) if gpu.name and gpu.memory_mib and ask_by else None
    )


def _offer_of_kai(node: Node) -> Offer | None:
    labels = node.metadata.labels
    if not re.fullmatch(r"[0-9]{1,9}", mib := labels[_MEMORY_LABEL]):
        return None
    return Offer(labels.get(_MODEL_LABEL, "unnamed"), int(mib), "gpu-fraction or gpu-memory")
