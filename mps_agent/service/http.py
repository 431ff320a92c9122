"""Serves an aiohttp application within a cap on connections.

aiohttp's own sites accept without a limit, and each TLS handshake holds 256 KiB. Import this module
only where a port is served: aiohttp takes a quarter of a second and 20 MiB.
"""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Iterator, Mapping

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, disable_created_metrics
from prometheus_client.aiohttp import make_aiohttp_handler
from prometheus_client.registry import Collector

from mps_agent.model.errors import AgentError
from mps_agent.service.listeners import Connection, listen_on_port, serve_connections
from mps_agent.service.tasks import Tasks

ANY_PATH = "/{path:.*}"
MAX_CONNECTIONS = 16
READ_BUFFER = 1 << 15  # two TLS records
HANDSHAKE_TIMEOUT = 5.0
IDLE_TIMEOUT = 120.0  # above the API server's 90 s, so that it is the one to hang up


class _Protocol(web.RequestHandler):
    def __init__(self, server: web.Server, connection: Connection) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]  # as its documentation allows
            keepalive_timeout=IDLE_TIMEOUT,
            auto_decompress=False,  # no caller compresses, and a few bytes could swell
            read_bufsize=READ_BUFFER // 2,
        )
        self.connection = connection
        self.ended = asyncio.Event()

    def connection_lost(self, exc: BaseException | None) -> None:
        self.ended.set()
        super().connection_lost(exc)


@contextlib.contextmanager
def busy(request: web.Request) -> Iterator[None]:
    """Keep newcomers from displacing a request's connection."""
    protocol = request.protocol
    assert isinstance(protocol, _Protocol)
    protocol.connection.busy = True
    try:
        yield
    finally:
        protocol.connection.busy = False


def listen(address: str | None, port: int) -> socket.socket:
    try:
        return listen_on_port(address, port)
    except OSError as error:
        raise AgentError(
            f"cannot listen on port {port}: {error.strerror}",
            "Free that port, or change the port or the address.",
        ) from error


async def serve(
    app: web.Application,
    listener: socket.socket,
    limit: int = MAX_CONNECTIONS,
    tls: ssl.SSLContext | None = None,
) -> None:
    """Accept connections until cancelled. Those that are open then are served on."""
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    server = runner.server
    assert server

    async def serve_one(connection: Connection) -> None:
        protocol = _Protocol(server, connection)
        with contextlib.suppress(OSError):  # the peer has gone, or does not speak TLS
            connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
                lambda: protocol,
                connection.socket,
                ssl=tls,
                ssl_handshake_timeout=HANDSHAKE_TIMEOUT if tls else None,
            )
            if tls:  # or each connection that waits for its turn would hold 256 KiB more
                transport.set_read_buffer_limits(READ_BUFFER)  # type: ignore[attr-defined]
            try:
                await protocol.ended.wait()
            except asyncio.CancelledError:  # a newcomer displaces it
                if not protocol.ended.is_set():
                    transport.abort()
                raise

    await serve_connections(listener, serve_one, limit)


def metrics_handler(collector: Collector) -> Handler:
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    registry.register(collector)
    return make_aiohttp_handler(registry)


def serve_routes(
    routes: Mapping[str, Handler], address: str | None, port: int, tasks: Tasks
) -> None:
    """Listen now, and answer GET in the background. The path `ANY_PATH` must come last."""
    listener = listen(address, port)
    app = web.Application()
    app.add_routes(web.get(path, handler) for path, handler in routes.items())
    tasks.keep(f"serving port {port}", lambda: serve(app, listener))
