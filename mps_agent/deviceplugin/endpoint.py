"""One resource's socket, kept registered with the kubelet."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc

from mps_agent.deviceplugin.desk import Desk
from mps_agent.deviceplugin.kubelet import DEADLINE, OPTIONS, Kubelet
from mps_agent.deviceplugin.units import preferred
from mps_agent.deviceplugin.wire.plugin_pb2 import (
    Choices,
    Devices,
    Empty,
    Grants,
    Options,
    Units,
    Wishes,
)
from mps_agent.errors import AgentError
from mps_agent.system.files import remove, socket_inode
from mps_agent.system.logs import Complaint, log
from mps_agent.system.waiting import Changes

INTERVAL = 0.5
Context = grpc.aio.ServicerContext[Any, Any]


class Endpoint:
    def __init__(self, resource: str, desk: Desk, kubelet: Kubelet) -> None:
        self._resource, self._desk, self._kubelet = resource, desk, kubelet
        # A resource's own name could be too long for a socket.
        self._path = kubelet.plugins / f"mps-agent-{zlib.crc32(resource.encode()):08x}.sock"
        self._server: grpc.aio.Server | None = None
        self._inode: int | None = None
        self._watchers, self._changes = 0, Changes()

    async def run(self) -> None:
        """A kubelet that starts deletes every plugin's socket, and waits to be told again."""
        complaint = Complaint(log, f"offering {self._resource}")
        while True:
            try:
                if self._inode is None or socket_inode(self._path) != self._inode:
                    await self._listen()
                if not self._watchers:
                    await self._kubelet.register(self._resource, self._path)
                    await self._changes.until(lambda: self._watchers, DEADLINE)
                complaint.worked()
            except (AgentError, OSError) as error:
                complaint.failed(error)
            await asyncio.sleep(INTERVAL)

    async def close(self) -> None:
        if server := self._server:
            self._server = self._inode = None
            await server.stop(None)

    async def _listen(self) -> None:
        await self.close()
        remove(self._path)
        server = grpc.aio.server(handlers=[self._handlers()])
        try:
            server.add_insecure_port(f"unix:{self._path}")
        except RuntimeError:
            raise AgentError(f"cannot listen on {self._path}. Check --kubelet-dir.") from None
        await server.start()
        self._server, self._inode = server, socket_inode(self._path)

    def _handlers(self) -> grpc.GenericRpcHandler:
        def unary(method: Callable[..., Any], request: Any) -> Any:
            return grpc.unary_unary_rpc_method_handler(method, request.FromString, _encode)

        methods = {
            "GetDevicePluginOptions": unary(self._options, Empty),
            "GetPreferredAllocation": unary(self._prefer, Wishes),
            "Allocate": unary(self._allocate, Choices),
            "PreStartContainer": unary(self._pre_start, Units),
            "ListAndWatch": grpc.unary_stream_rpc_method_handler(self._watch, None, _encode),
        }
        return grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)

    async def _options(self, _: Empty, context: Context) -> Options:
        return OPTIONS

    async def _watch(self, _: bytes, context: Context) -> AsyncIterator[Devices]:
        self._watchers += 1
        self._changes.announce()
        said = None
        try:
            while True:
                if (health := self._desk.health(self._resource)) != said:
                    devices, said = self._desk.devices(health), health
                    healthy = sum(device.health == "Healthy" for device in devices.devices)
                    log.info("offering %d of %d %s", healthy, len(devices.devices), self._resource)
                    yield devices
                await asyncio.sleep(INTERVAL)
        finally:
            self._watchers -= 1

    async def _prefer(self, wishes: Wishes, context: Context) -> Choices:
        chosen = (preferred(w.available, w.required, w.size) for w in wishes.containers)
        return Choices(containers=[Units(ids=ids) for ids in chosen])

    async def _allocate(self, choices: Choices, context: Context) -> Grants:
        return Grants(containers=[self._desk.allocate(units.ids) for units in choices.containers])

    async def _pre_start(self, units: Units, context: Context) -> Empty:
        try:
            await self._desk.admit(units.ids)
        except AgentError as error:
            log.warning("holding a container: %s", error)
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"mps-agent: {error}")
        return Empty()


def _encode(message: Any) -> bytes:
    return bytes(message.SerializeToString())
