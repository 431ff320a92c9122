"""This module serves gRPC to the kubelet, on a socket in one of the kubelet's directories."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import grpc

from mps_agent.linux.files import remove, socket_inode
from mps_agent.model.errors import AgentError

Context = grpc.aio.ServicerContext[Any, Any]
_CAPS = (
    ("grpc.max_allowed_incoming_connections", 16),
    ("grpc.server_handshake_timeout_ms", 5000),
    ("grpc.max_receive_message_length", 4 << 20),
)


def encode(message: Any) -> bytes:
    """Serialise a reply. None is the empty message."""
    return b"" if message is None else bytes(message.SerializeToString())


def unary(method: Callable[[Any, Context], Awaitable[Any]], request: Any = None) -> Any:
    """Make a handler. `request` is the class of its message, unless that is not read."""
    return grpc.unary_unary_rpc_method_handler(method, request and request.FromString, encode)


def constant(reply: Any = None) -> Any:
    """Make a handler that always gives the same reply."""

    async def answer(request: bytes, context: Context) -> Any:
        return reply

    return unary(answer)


def service(name: str, methods: Mapping[str, Any]) -> grpc.GenericRpcHandler:
    return grpc.method_handlers_generic_handler(name, dict(methods))


class PluginSocket:
    """This server listens anew whenever its socket has been deleted or replaced."""

    def __init__(self, path: Path, services: Sequence[grpc.GenericRpcHandler]) -> None:
        self.path = path
        self._services = services
        self._server: grpc.aio.Server | None = None
        self._inode: int | None = None

    async def listen(self) -> None:
        """Listen, unless this server still does. Raises AgentError or OSError."""
        if self._inode is not None and socket_inode(self.path) == self._inode:
            return
        await self.close()
        remove(self.path)
        server = grpc.aio.server(
            handlers=self._services, options=_CAPS, maximum_concurrent_rpcs=1024
        )
        try:
            server.add_insecure_port(f"unix:{self.path}")
        except RuntimeError:
            raise AgentError(f"cannot listen on {self.path}. Check --kubelet-dir.") from None
        await server.start()
        self._server = server
        self._inode = socket_inode(self.path)

    async def close(self) -> None:
        if server := self._server:
            self._server = self._inode = None
            await server.stop(None)
