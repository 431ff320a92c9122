"""Calls the kubelet, and serves gRPC to it on sockets in its directories.

The kubelet watches `plugins_registry/`, and asks each socket there what it is. A CSI or DRA driver
that names no other endpoint is then called on that same socket, so it needs no sidecar.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import grpc

from mps_agent.k8s import names
from mps_agent.k8s.protos.deviceplugin_pb2 import DevicePluginOptions, RegisterRequest
from mps_agent.k8s.protos.podresources_pb2 import ListPodResourcesResponse
from mps_agent.k8s.protos.registration_pb2 import PluginInfo, RegistrationStatus
from mps_agent.linux.files import is_listening, remove, socket_inode
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.service.deadlines import poll
from mps_agent.service.logs import FailureLog, log
from mps_agent.service.tasks import Tasks

DEADLINE = 5.0
# Within a second of its start a kubelet admits its pods again, and fails some of them if their
# device plugin has not registered by then.
START_POLL = 0.02
OPTIONS = DevicePluginOptions(pre_start_required=True, get_preferred_allocation_available=True)
_CHANNEL = (("grpc.default_authority", "localhost"), ("grpc.use_local_subchannel_pool", 1))


class Kubelet:
    """Registers device plugins, and lists the devices that pods hold."""

    def __init__(self, directory: Path) -> None:
        self.plugins = directory.absolute() / "device-plugins"
        self._resources = directory.absolute() / "pod-resources"

    async def await_start(self) -> None:
        """Return as soon as the kubelet takes registrations, or else after the deadline."""
        await poll(lambda: is_listening(self.plugins / "kubelet.sock"), DEADLINE, START_POLL)

    async def register(self, resource: str, socket: Path) -> None:
        request = RegisterRequest(
            version="v1beta1", endpoint=socket.name, resource_name=resource, options=OPTIONS
        )
        await _call(self.plugins, "/v1beta1.Registration/Register", request.SerializeToString())

    async def pod_resources(self) -> ListPodResourcesResponse:
        reply = await _call(self._resources, "/v1.PodResourcesLister/List", b"")
        return ListPodResourcesResponse.FromString(reply)


async def _call(directory: Path, method: str, request: bytes) -> bytes:
    """Call the kubelet on a new connection, so that none is ever stale."""
    socket = directory / "kubelet.sock"
    try:
        async with grpc.aio.insecure_channel(f"unix:{socket}", _CHANNEL) as channel:
            call = channel.unary_unary(method, bytes, bytes)
            return await call(request, timeout=DEADLINE)
    except grpc.aio.AioRpcError as error:
        if error.code() is grpc.StatusCode.UNAVAILABLE:
            raise AgentError(f"no kubelet answers on {socket}", "Check --kubelet-dir.") from None
        raise AgentError(f"the kubelet answers: {error.details()}") from None


Context = grpc.aio.ServicerContext[Any, Any]
_CAPS = (
    # The kubelet connects anew for each CSI call, and a node's pods can all start at once.
    ("grpc.max_allowed_incoming_connections", 512),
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
    """Listens anew whenever its socket has been deleted or replaced."""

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
            raise AgentError(f"cannot listen on {self.path}", "Check --kubelet-dir.") from None
        await server.start()
        self._server = server
        self._inode = socket_inode(self.path)

    async def close(self, grace: float | None = None) -> None:
        """Stop listening, and give the calls that are under way this many seconds to end."""
        if server := self._server:
            self._server = self._inode = None
            await server.stop(grace)


INTERVAL = 1.0


class Registration:
    """A registration serves a driver's services for as long as it runs."""

    def __init__(
        self,
        kubelet_dir: Path,
        kind: str,
        version: str,
        services: Sequence[grpc.GenericRpcHandler],
        instance: str = "",
    ) -> None:
        """Take the kubelet's word for the `kind` of driver, and for the `version` of its API.

        Each `instance` has a socket of its own, and the kubelet calls the newest.
        """
        registry = kubelet_dir.absolute() / "plugins_registry"
        if not registry.is_dir():
            raise UsageError(f"there is no {registry}", "Check --kubelet-dir.")
        info = PluginInfo(type=kind, name=names.DRIVER, supported_versions=[version])
        methods = {
            "GetInfo": constant(info),
            "NotifyRegistrationStatus": unary(self._note_status, RegistrationStatus),
        }
        own = service("pluginregistration.Registration", methods)
        name = "-".join(filter(None, [names.DRIVER, kind, instance]))
        self._socket = PluginSocket(registry / f"{name}.sock", [own, *services])
        self._tasks: Tasks | None = None
        self._kind = kind
        self.registered = asyncio.Event()
        self._failure_log = FailureLog(log, "registering with the kubelet")

    def start(self, tasks: Tasks) -> None:
        """Serve, unless that has begun already."""
        if not self._tasks:
            self._tasks = tasks.branch()
            self._tasks.every("serving the kubelet", INTERVAL, self._socket.listen)
            for path in self._socket.path.parent.glob(f"{names.DRIVER}-{self._kind}*.sock"):
                if not is_listening(path):  # a killed instance has left it
                    with contextlib.suppress(OSError):
                        path.unlink()

    async def close(self, grace: float | None = None) -> None:
        if self._tasks:
            self._tasks.cancel()
        await self._socket.close(grace)

    async def _note_status(self, status: RegistrationStatus, context: Context) -> None:
        if status.plugin_registered:
            self.registered.set()
            self._failure_log.worked()
            log.info("registered with the kubelet as the %s %s", self._kind, names.DRIVER)
        else:  # the kubelet tries again by itself
            self._failure_log.failed(status.error)
