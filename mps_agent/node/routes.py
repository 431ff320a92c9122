"""The routes by which `--cluster` reads a node's status, events and MPS logs."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from mps_agent import __version__
from mps_agent.metrics import Groups, require_key
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.paths import GroupPaths
from mps_agent.model.settings import ServiceSettings
from mps_agent.mps.log import Transcript
from mps_agent.node.replies import (
    EVENTS_ROUTE,
    LOG_ROUTE,
    STATUS_ROUTE,
    NodeEvents,
    NodeGroups,
    NodeLog,
)
from mps_agent.rundir.history import groups_with_history, read_events
from mps_agent.service import http
from mps_agent.service.deadlines import SingleFlight

DEADLINE = 10.0
Query = Mapping[str, str]


def cluster_routes(settings: ServiceSettings, groups: Groups) -> dict[str, Handler]:
    """Return the routes that `--cluster` asks. Their replies are made in one thread."""
    replying = SingleFlight()

    async def answer(reply: Callable[[Path, Query], object], request: web.Request) -> web.Response:
        require_key(request, settings)
        try:
            with http.busy(request):
                found = await replying.run(DEADLINE, reply, settings.root, request.query)
        except AgentError as error:
            status = 400 if isinstance(error, UsageError) else 500
            return web.Response(status=status, body=str(error).encode(errors="replace"))
        return web.Response(body=msgspec.json.encode(found), content_type="application/json")

    def status(root: Path, query: Query) -> NodeGroups:
        return NodeGroups(list(groups(root)), __version__)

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
