"""Asks node services through the API server's pod proxy, all at once."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct

from mps_agent.k8s.api import MAX_CALLS, TIMEOUT, Api, ApiError, pod_path
from mps_agent.k8s.names import PORT_KEY
from mps_agent.k8s.pod import Pod
from mps_agent.model.codes import Code, Reason
from mps_agent.model.settings import KEY_PARAMETER, NodeSettings
from mps_agent.model.text import listing, plain, sentences

T = TypeVar("T")
DEADLINE = TIMEOUT[1]  # for each node; its thread gives up at the same time

_MISSING = Code.NO_NODE_SERVICE.reason()
_FORBIDDEN = Code.FORBIDDEN.reason("you may not ask the node service (get pods/proxy)")


class NodeReply(Struct, Generic[T], frozen=True):
    """What one node said, or why it said nothing."""

    content: T | None = None
    problem: Reason | None = None


class Problem(Struct, frozen=True):
    """Something that could not be found out, with the nodes that it concerns."""

    code: str
    message: str
    nodes: list[str] = []

    @property
    def cause(self) -> str:
        return f"{listing(self.nodes)}: {self.message}" if self.nodes else self.message

    def __str__(self) -> str:
        return sentences(self.cause, Code.of(self.code).cure_for())


def problems_of(replies: Mapping[str, NodeReply[T]]) -> list[Problem]:
    """Gather the nodes that have the same problem, so that 200 of them take one line."""
    nodes = defaultdict(list)
    for node, reply in sorted(replies.items()):
        if reply.problem:
            nodes[reply.problem].append(node)
    return [Problem(reason.code, reason.message, found) for reason, found in nodes.items()]


async def ask_nodes(
    api: Api,
    services: Mapping[str, Pod],
    route: str,
    shape: type[T],
    queries: Mapping[str, Mapping[str, str]],
    deadline: float = DEADLINE,
) -> dict[str, NodeReply[T]]:
    """Send each node in `queries` its query. No node's failure is raised."""
    turn = asyncio.Semaphore(MAX_CALLS - 2)  # so that a deadline starts only with its request

    async def ask(node: str) -> NodeReply[T]:
        if (pod := services.get(node)) is None:
            return NodeReply(problem=_MISSING)
        query = {**queries[node], KEY_PARAMETER: pod.metadata.annotations.get(PORT_KEY, "")}
        try:
            async with turn, asyncio.timeout(deadline):
                body = await api.call("GET", _proxy_path(pod) + route, bytes, query)
        except TimeoutError:
            return _silent(f"no answer in {deadline:g} s")
        except ApiError as error:
            return NodeReply(problem=_FORBIDDEN) if error.status == 403 else _silent(str(error))
        try:
            return NodeReply(msgspec.json.decode(body, type=shape))
        except (ValueError, RecursionError) as error:
            message = f"the node service's answer cannot be read ({error})"
            return NodeReply(problem=Code.STATUS_UNREADABLE.reason(plain(message)))

    return dict(zip(queries, await asyncio.gather(*map(ask, queries)), strict=True))


def _proxy_path(pod: Pod) -> str:
    ports: Iterable[int] = (p.container_port for c in pod.spec.containers for p in c.ports)
    port = next(iter(ports), NodeSettings.port.default)
    return f"{pod_path(pod.metadata.namespace, pod.metadata.name)}:{port}/proxy"


def _silent(cause: str) -> NodeReply[T]:
    return NodeReply(problem=Code.NODE_SILENT.reason(plain(cause, 200)))
