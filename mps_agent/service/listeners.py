"""Accepts connections within a cap, so that no peer can use up our descriptors."""

import asyncio
import resource
import socket
from collections.abc import Callable, Coroutine

from mps_agent.service.tasks import all_tasks

RESERVED_DESCRIPTORS = 32  # for supervision, which needs a few to start a daemon


class Connection:
    """One accepted socket. It is `busy` while closing it would lose a request."""

    def __init__(self, peer: socket.socket) -> None:
        self.socket = peer
        self.busy = False


def listen_on_port(address: str | None, port: int) -> socket.socket:
    """Return a listening TCP socket, on one address or on all of them. Raises OSError."""
    if not address and socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    family = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0][0] if address else None
    return socket.create_server((address or "", port), family=family or socket.AF_INET)


async def serve_connections(
    listener: socket.socket,
    handle: Callable[[Connection], Coroutine[object, object, None]],
    limit: int,
) -> None:
    """Run `handle` for each connection, for ever. The socket is closed when its handler ends.

    At the limit, a newcomer displaces the oldest connection that is not busy, so idle ones cannot
    lock anyone out. If all are busy, newcomers wait in the kernel's queue, which costs us nothing.
    """
    loop = asyncio.get_running_loop()
    tasks = all_tasks.branch()
    connections: dict[asyncio.Task[None], Connection] = {}
    listener.setblocking(False)
    while True:
        try:
            peer, _ = await loop.sock_accept(listener)
        except OSError:  # out of descriptors, or the peer has gone already
            await asyncio.sleep(0.1)
            continue
        try:
            # A new descriptor is the lowest free one, so its number tells how many are open.
            left = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - peer.fileno()
            while len(connections) >= (limit if left > RESERVED_DESCRIPTORS else 2):
                if idle := next((t for t, each in connections.items() if not each.busy), None):
                    idle.cancel()
                await asyncio.wait(connections, timeout=0.1, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            peer.close()
            raise
        connection = Connection(peer)
        task = tasks.once("serving a connection", handle(connection))
        connections[task] = connection
        task.add_done_callback(lambda done: connections.pop(done).socket.close())
        await asyncio.sleep(0)  # accepting does not yield while connections are waiting
