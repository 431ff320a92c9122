"""Serves the kubelet's device plugin API.

A failed Allocate ends the pod, and a ReplicaSet would make another without end. So Allocate never
fails; `admit` refuses instead, and the kubelet shows the reason and tries again.
"""

import asyncio
import zlib
from collections.abc import AsyncIterator, Collection, Mapping

import grpc

from mps_agent.inject import NO_GPU, ContainerEdits
from mps_agent.k8s.kubelet import (
    DEADLINE,
    OPTIONS,
    Context,
    Kubelet,
    PluginSocket,
    constant,
    encode,
    service,
    unary,
)
from mps_agent.k8s.protos import deviceplugin_pb2 as api
from mps_agent.model.client_options import ClientOptions
from mps_agent.model.errors import AgentError
from mps_agent.model.limits import refuse_tiny_share
from mps_agent.model.text import count
from mps_agent.service.deadlines import Changes
from mps_agent.service.logs import log
from mps_agent.service.tasks import Tasks
from mps_agent.sources.deviceplugin.kubelet_tenants import KubeletTenants
from mps_agent.sources.deviceplugin.units import (
    ResourceLayout,
    grant,
    preferred,
    preferred_whole_gpus,
    whole_gpus,
)
from mps_agent.supervisor.desired import Desired
from mps_agent.tenancy.containers import own_pipe
from mps_agent.tenancy.node_agent import NodeAgent

GATE_WAIT = 20.0  # the kubelet gives up after 30 s


class Allocator:
    """The allocator answers the kubelet's questions about the units of a node's groups."""

    def __init__(self, layout: ResourceLayout, agent: NodeAgent, tenants: KubeletTenants) -> None:
        self._layout = layout
        self._agent = agent
        self._groups = agent.groups
        self._tenants = tenants

    def health(self, resource: str) -> dict[str, bool]:
        """Say, by UUID, whether each GPU that offers this resource is healthy."""
        return {
            uuid: bool(group.status.takes_work)
            for uuid, group in self._groups.items()
            if self._layout.resource_for(group.desired.gpu) == resource
        }

    def devices(self, health: Mapping[str, bool]) -> api.ListAndWatchResponse:
        response = api.ListAndWatchResponse()
        for uuid, healthy in health.items():
            group = self._groups[uuid].desired
            nodes = [api.NUMANode(ID=node) for node in group.gpu.numa_nodes]
            topology = api.TopologyInfo(nodes=nodes) if nodes else None
            state = "Healthy" if healthy else "Unhealthy"
            for id in self._layout.units(group):
                response.devices.add(ID=id, health=state, topology=topology)
        return response

    async def prefer(
        self, resource: str, request: api.ContainerPreferredAllocationRequest
    ) -> list[str]:
        available, required = request.available_deviceIDs, request.must_include_deviceIDs
        size = request.allocation_size
        if whole := preferred_whole_gpus(available, required, size, self._desired()):
            return whole
        later = [] if required else await self._tenants.sizes_after_init(resource, size)
        return preferred(available, required, size, self._layout.spread, later)

    def allocate(self, ids: Collection[str]) -> api.ContainerAllocateResponse:
        if whole := whole_gpus(ids, self._desired()):
            return _response(self._agent.whole_gpu_edits(whole))
        try:
            desired, share = grant(ids, self._desired())
        except AgentError:
            # No GPU at all, since a kubelet that has just started may skip the gate.
            return api.ContainerAllocateResponse(envs=NO_GPU.env)
        return _response(self._agent.edits(desired, share, ClientOptions()))

    async def admit(self, ids: Collection[str]) -> None:
        """Be the gate: wait until a container with these units would get its share, or refuse."""
        if whole := whole_gpus(ids, self._desired()):
            await self._tenants.refresh()
            await self._agent.whole_gpu_gate(whole, GATE_WAIT)
            return
        desired, share = grant(ids, self._desired())
        refuse_tiny_share(
            share.memory_mib, f"a share of {count(len(ids), 'unit')}", "Ask for more units."
        )
        self._tenants.expect(ids)
        await self._tenants.refresh()
        holder = self._tenants.holder_of(ids)
        # The kubelet asks about each of the container's resources alone.
        grant(holder.all_ids, self._desired())
        if problem := next(filter(None, map(own_pipe, holder.containers)), None):
            raise problem
        await self._agent.gate(desired, share, holder.uid, GATE_WAIT)

    def _desired(self) -> list[Desired]:
        return [group.desired for group in self._groups.values()]


def _response(edits: ContainerEdits) -> api.ContainerAllocateResponse:
    mounts = [
        api.Mount(container_path=m.destination, host_path=m.source, read_only=m.read_only)
        for m in edits.mounts
    ]
    nodes = [
        api.DeviceSpec(container_path=node, host_path=node, permissions="rw")
        for node in edits.access.nodes
    ]
    cdi = [api.CDIDevice(name=name) for name in edits.access.cdi_devices]
    return api.ContainerAllocateResponse(
        envs=edits.env, mounts=mounts, devices=nodes, cdi_devices=cdi
    )


INTERVAL = 0.5


class Endpoint:
    """The socket of one resource, which it keeps registered with the kubelet."""

    def __init__(self, resource: str, allocator: Allocator, kubelet: Kubelet) -> None:
        self._resource = resource
        self._allocator = allocator
        self._kubelet = kubelet
        # A resource's own name could be too long for a socket.
        path = kubelet.plugins / f"mps-agent-{zlib.crc32(resource.encode()):08x}.sock"
        self._socket = PluginSocket(path, [self._service()])
        self._watchers = 0
        self._changes = Changes()

    def start(self, tasks: Tasks) -> None:
        tasks.every(f"offering {self._resource}", INTERVAL, self._register)

    async def _register(self) -> None:
        """Listen and register, and again whenever a starting kubelet has deleted the socket."""
        if not self._watchers:
            await self._kubelet.await_start()  # it deletes the sockets just before it listens
        await self._socket.listen()
        if not self._watchers:
            await self._kubelet.register(self._resource, self._socket.path)
            await self._changes.until(lambda: self._watchers, DEADLINE)

    async def close(self) -> None:
        await self._socket.close()

    def _service(self) -> grpc.GenericRpcHandler:
        methods = {
            "GetDevicePluginOptions": constant(OPTIONS),
            "GetPreferredAllocation": unary(self._prefer, api.PreferredAllocationRequest),
            "Allocate": unary(self._allocate, api.AllocateRequest),
            "PreStartContainer": unary(self._pre_start, api.PreStartContainerRequest),
            "ListAndWatch": grpc.unary_stream_rpc_method_handler(self._watch, None, encode),
        }
        return service("v1beta1.DevicePlugin", methods)

    async def _watch(self, _: bytes, context: Context) -> AsyncIterator[api.ListAndWatchResponse]:
        self._watchers += 1
        self._changes.announce()
        said = None
        try:
            while True:
                if (health := self._allocator.health(self._resource)) != said:
                    devices = self._allocator.devices(health)
                    said = health
                    healthy = sum(device.health == "Healthy" for device in devices.devices)
                    log.info("offering %d of %d %s", healthy, len(devices.devices), self._resource)
                    yield devices
                await asyncio.sleep(INTERVAL)
        finally:
            self._watchers -= 1

    async def _prefer(
        self, request: api.PreferredAllocationRequest, context: Context
    ) -> api.PreferredAllocationResponse:
        response = api.PreferredAllocationResponse()
        for each in request.container_requests:
            response.container_responses.add(
                deviceIDs=await self._allocator.prefer(self._resource, each)
            )
        return response

    async def _allocate(self, request: api.AllocateRequest, _: Context) -> api.AllocateResponse:
        responses = [self._allocator.allocate(c.devices_ids) for c in request.container_requests]
        return api.AllocateResponse(container_responses=responses)

    async def _pre_start(
        self, request: api.PreStartContainerRequest, context: Context
    ) -> api.PreStartContainerResponse:
        try:
            await self._allocator.admit(request.devices_ids)
        except AgentError as error:
            log.warning("holding a container: %s", error)
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"mps-agent: {error}")
        return api.PreStartContainerResponse()
