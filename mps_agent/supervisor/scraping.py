"""This module answers Prometheus over HTTP, within caps on connections, time and bytes.

The library's own server starts a thread for every connection, without a limit.
"""

import asyncio
import contextlib
from collections.abc import Callable

from prometheus_client import CollectorRegistry, disable_created_metrics, make_wsgi_app
from prometheus_client.registry import Collector

from mps_agent.linux.listener import Connection, listen_on_port, serve_connections
from mps_agent.linux.tasks import Tasks
from mps_agent.linux.waiting import SingleFlight
from mps_agent.model.errors import AgentError

MAX_CONNECTIONS = 16
MAX_REQUEST_BYTES = 1 << 14
DEADLINE = 10.0  # for each of request, rendering and response


def serve_metrics(collector: Collector, address: str | None, port: int, tasks: Tasks) -> None:
    """Serve a collector's metrics at every path. They are rendered in a thread, one at a time."""
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    registry.register(collector)
    application = make_wsgi_app(registry)
    rendering = SingleFlight()
    try:
        listener = listen_on_port(address or "0.0.0.0", port)
    except OSError as error:
        raise AgentError(f"cannot serve metrics on port {port}: {error.strerror}.") from error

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
