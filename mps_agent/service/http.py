"""This module answers Prometheus over HTTP, within caps on connections, time and bytes.

The library's own server starts a thread for every connection, without a limit.
"""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from urllib.parse import parse_qsl

from prometheus_client import CollectorRegistry, disable_created_metrics, make_wsgi_app
from prometheus_client.registry import Collector

from mps_agent.model.errors import AgentError, UsageError
from mps_agent.service.deadlines import SingleFlight
from mps_agent.service.listeners import Connection, listen_on_port, serve_connections
from mps_agent.service.tasks import Tasks

MAX_CONNECTIONS = 16
MAX_REQUEST_BYTES = 1 << 14
DEADLINE = 10.0  # for each of request, rendering and response
# A route takes the query's parameters, and returns JSON.
Routes = Mapping[str, Callable[[Mapping[str, str]], bytes]]


def serve_metrics(
    collector: Collector, address: str | None, port: int, tasks: Tasks, routes: Routes | None = None
) -> None:
    """Serve the routes, and metrics at every other path. Replies are made in one thread."""
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    registry.register(collector)
    application = _with_routes(make_wsgi_app(registry), routes or {})
    rendering = SingleFlight()
    try:
        listener = listen_on_port(address, port)
    except OSError as error:
        raise AgentError(
            f"cannot serve metrics on port {port}: {error.strerror}",
            "Free that port, or change the port or the address.",
        ) from error

    async def answer(connection: Connection) -> None:
        loop = asyncio.get_running_loop()
        with contextlib.suppress(OSError):  # the peer hung up, or a deadline passed
            if request := await _read_request(connection):
                connection.busy = True
                response = await rendering.run(DEADLINE, _respond, application, request)
                connection.busy = False
                async with asyncio.timeout(DEADLINE):
                    await loop.sock_sendall(connection.socket, response)

    tasks.keep("serving metrics", lambda: serve_connections(listener, answer, MAX_CONNECTIONS))


def _with_routes(metrics: Callable[..., list[bytes]], routes: Routes) -> Callable[..., list[bytes]]:
    def application(request: dict[str, str], start_response: Callable[..., None]) -> list[bytes]:
        route = routes.get(request["PATH_INFO"])
        if route is None:
            return metrics(request, start_response)
        try:
            body = route(dict(parse_qsl(request["QUERY_STRING"])))
        except AgentError as error:
            status = "400 Bad Request" if isinstance(error, UsageError) else "500 Server Error"
            start_response(status, [("Content-Type", "text/plain")])
            return [str(error).encode(errors="replace")]
        start_response("200 OK", [("Content-Type", "application/json")])
        return [body]

    return application


async def _read_request(connection: Connection) -> dict[str, str] | None:
    """Return a request as a WSGI environment, or None if it is cut short or too large."""
    loop = asyncio.get_running_loop()
    head = b""
    async with asyncio.timeout(DEADLINE):
        while b"\n\r\n" not in head and b"\n\n" not in head:
            data = await loop.sock_recv(connection.socket, 4096)
            head += data
            if not data or len(head) > MAX_REQUEST_BYTES:
                return None
    first, *headers = head.decode("latin-1").split("\n")
    method, _, rest = first.partition(" ")
    path, _, query = rest.partition(" ")[0].partition("?")
    request = {"REQUEST_METHOD": method, "PATH_INFO": path, "QUERY_STRING": query}
    for name, _, text in (header.partition(":") for header in headers):
        request[f"HTTP_{name.upper().replace('-', '_')}"] = text.strip()
    return request


def _respond(application: Callable[..., list[bytes]], request: dict[str, str]) -> bytes:
    lines = []

    def start_response(status: str, headers: list[tuple[str, str]]) -> None:
        lines.append(f"HTTP/1.0 {status}")
        lines.extend(f"{name}: {text}" for name, text in headers)

    body = b"".join(application(request, start_response))
    return "\r\n".join([*lines, f"Content-Length: {len(body)}", "", ""]).encode() + body
