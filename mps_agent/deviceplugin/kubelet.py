"""Our two calls to the kubelet, each on a connection of its own so that none is ever stale."""

from pathlib import Path

import grpc

from mps_agent.deviceplugin.wire.holdings_pb2 import Holdings
from mps_agent.deviceplugin.wire.plugin_pb2 import Options, Registration
from mps_agent.errors import AgentError

DEADLINE = 5.0
OPTIONS = Options(pre_start_required=True, has_preferred_allocation=True)
_CHANNEL = (("grpc.default_authority", "localhost"), ("grpc.use_local_subchannel_pool", 1))


class Kubelet:
    def __init__(self, directory: Path) -> None:
        self.plugins = directory.absolute() / "device-plugins"
        self._resources = directory.absolute() / "pod-resources"

    async def register(self, resource: str, socket: Path) -> None:
        request = Registration(
            version="v1beta1", socket_name=socket.name, resource=resource, options=OPTIONS
        )
        await _call(self.plugins, "/v1beta1.Registration/Register", request.SerializeToString())

    async def holdings(self) -> Holdings:
        return Holdings.FromString(await _call(self._resources, "/v1.PodResourcesLister/List", b""))


async def _call(directory: Path, method: str, request: bytes) -> bytes:
    socket = directory / "kubelet.sock"
    try:
        async with grpc.aio.insecure_channel(f"unix:{socket}", _CHANNEL) as channel:
            call = channel.unary_unary(method, bytes, bytes)
            return await call(request, timeout=DEADLINE)
    except grpc.aio.AioRpcError as error:
        if error.code() is grpc.StatusCode.UNAVAILABLE:
            raise AgentError(f"no kubelet answers on {socket}. Check --kubelet-dir.") from None
        raise AgentError(f"the kubelet answers: {error.details()}") from None
