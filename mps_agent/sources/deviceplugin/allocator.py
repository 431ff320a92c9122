"""This module says which units there are, and what a container gets for them.

A failed Allocate ends the pod, and a ReplicaSet would make another without end. So Allocate never
fails; `admit` refuses instead, and the kubelet shows the reason and tries again.
"""

from collections.abc import Collection, Mapping

from mps_agent.inject.edits import ContainerEdits
from mps_agent.inject.gpu_access import NO_GPU
from mps_agent.k8s.node_agent import NodeAgent
from mps_agent.k8s.protos import deviceplugin_pb2 as api
from mps_agent.model.errors import AgentError
from mps_agent.model.limits import Limits
from mps_agent.sources.deviceplugin.tenants import KubeletTenants
from mps_agent.sources.deviceplugin.units import ResourceLayout, grant, preferred
from mps_agent.supervisor.desired import Desired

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
            uuid: self._agent.is_healthy(group)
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

    def prefer(self, request: api.ContainerPreferredAllocationRequest) -> list[str]:
        available, required = request.available_deviceIDs, request.must_include_deviceIDs
        return preferred(available, required, request.allocation_size, self._layout.spread)

    def allocate(self, ids: Collection[str]) -> api.ContainerAllocateResponse:
        try:
            desired, share = self._grant(ids)
        except AgentError:
            # No GPU at all, since a kubelet that has just started may skip the gate.
            return api.ContainerAllocateResponse(envs=NO_GPU.env)
        return _response(self._agent.edits(desired, share))

    async def admit(self, ids: Collection[str]) -> None:
        """Be the gate: wait until a container with these units would get its share, or refuse."""
        desired, share = self._grant(ids)
        self._tenants.expect(ids)
        await self._tenants.refresh()
        await self._agent.gate(desired, share, GATE_WAIT)

    def _grant(self, ids: Collection[str]) -> tuple[Desired, Limits]:
        return grant(ids, [group.desired for group in self._groups.values()])


def _response(edits: ContainerEdits) -> api.ContainerAllocateResponse:
    """Render the edits as the kubelet takes them."""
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
