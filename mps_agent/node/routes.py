"""This module serves the groups' metrics, and for `--cluster` their status, events and MPS logs.

Any pod can reach the port. So whatever names a pod, a namespace or a user goes only to callers
that have its key. That is in the query, since the API server's pod proxy passes on no credentials.
"""

import functools
import hmac
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from mps_agent import __version__
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.paths import GroupPaths
from mps_agent.model.settings import ServiceSettings
from mps_agent.model.status import GroupStatus
from mps_agent.mps.log import Transcript
from mps_agent.node.metrics import GroupCollector
from mps_agent.node.replies import (
    EVENTS_ROUTE,
    KEY_PARAMETER,
    LOG_ROUTE,
    STATUS_ROUTE,
    NodeEvents,
    NodeLog,
    NodeStatus,
)
from mps_agent.rundir.history import groups_with_history, read_events
from mps_agent.rundir.status import read_all
from mps_agent.service import http
from mps_agent.service.deadlines import SingleFlight
from mps_agent.service.tasks import Tasks

DEADLINE = 10.0
Query = Mapping[str, str]
Groups = Callable[[Path], Sequence[GroupStatus]]  # reads those under a root


def serve_group_metrics(
    settings: ServiceSettings,
    port: int,
    tasks: Tasks,
    groups: Groups = read_all,
    routes: Mapping[str, Handler] | None = None,
) -> None:
    """Serve the routes, and at any other path the groups' metrics."""
    read = functools.partial(groups, settings.root)
    public = http.metrics_handler(GroupCollector(read, with_names=False))
    whole = http.metrics_handler(GroupCollector(read, with_names=True))

    async def metrics(request: web.Request) -> web.StreamResponse:
        if not request.query.get(KEY_PARAMETER):
            return await public(request)
        _require_key(request, settings)  # or a scraper with a wrong one would silently get less
        return await whole(request)

    http.serve_routes({**(routes or {}), http.ANY_PATH: metrics}, settings.address, port, tasks)


def _require_key(request: web.Request, settings: ServiceSettings) -> None:
    given = request.query.get(KEY_PARAMETER, "")
    if not (settings.port_key and hmac.compare_digest(ascii(given), ascii(settings.port_key))):
        raise web.HTTPUnauthorized(text=f"this needs the port's key, as ?{KEY_PARAMETER}=KEY")


def cluster_routes(settings: ServiceSettings, groups: Groups) -> dict[str, Handler]:
    """Return the routes that `--cluster` asks. Their replies are made in one thread."""
    replying = SingleFlight()

    async def answer(reply: Callable[[Path, Query], object], request: web.Request) -> web.Response:
        _require_key(request, settings)
        try:
            with http.busy(request):
                found = await replying.run(DEADLINE, reply, settings.root, request.query)
        except AgentError as error:
            status = 400 if isinstance(error, UsageError) else 500
            return web.Response(status=status, body=str(error).encode(errors="replace"))
        return web.Response(body=msgspec.json.encode(found), content_type="application/json")

    def status(root: Path, query: Query) -> NodeStatus:
        return NodeStatus(list(groups(root)), __version__)

    replies = {STATUS_ROUTE: status, EVENTS_ROUTE: _events, LOG_ROUTE: _log}
    return {path: functools.partial(answer, reply) for path, reply in replies.items()}


def _events(root: Path, query: Query) -> NodeEvents:
    try:
        since = float(query.get("since", 0))
    except ValueError:
        raise UsageError("`since` must be a time in seconds since 1970.") from None
    only = [GroupPaths(root, query["group"])] if "group" in query else None
    found, problems = read_events(only or groups_with_history(root))
    return NodeEvents([event for event in found if event.time.timestamp() >= since], problems)


def _log(root: Path, query: Query) -> NodeLog:
    transcript = Transcript(GroupPaths(root, query.get("group", "")), "raw" in query)
    if "position" in query:
        transcript.position = query["position"]
    lines = transcript.news() if "position" in query else transcript.history()
    return NodeLog(lines, transcript.position)
