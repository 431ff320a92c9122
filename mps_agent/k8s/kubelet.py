"""This module calls the kubelet, on a new connection each time so that none is stale."""

from pathlib import Path

import grpc

from mps_agent.k8s.protos.deviceplugin_pb2 import DevicePluginOptions, RegisterRequest
from mps_agent.k8s.protos.podresources_pb2 import ListPodResourcesResponse
from mps_agent.model.errors import AgentError

DEADLINE = 5.0
OPTIONS = DevicePluginOptions(pre_start_required=True, get_preferred_allocation_available=True)
_CHANNEL = (("grpc.default_authority", "localhost"), ("grpc.use_local_subchannel_pool", 1))


class Kubelet:
    """This client registers device plugins, and lists the devices that pods hold."""

    def __init__(self, directory: Path) -> None:
        self.plugins = directory.absolute() / "device-plugins"
        self._resources = directory.absolute() / "pod-resources"

    async def register(self, resource: str, socket: Path) -> None:
        request = RegisterRequest(
            version="v1beta1", endpoint=socket.name, resource_name=resource, options=OPTIONS
        )
        await _call(self.plugins, "/v1beta1.Registration/Register", request.SerializeToString())

    async def pod_resources(self) -> ListPodResourcesResponse:
        reply = await _call(self._resources, "/v1.PodResourcesLister/List", b"")
        return ListPodResourcesResponse.FromString(reply)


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
