"""This module says which units there are, and what a container gets for them.

A failed Allocate ends the pod, and a ReplicaSet would make another without end. So Allocate never
fails; `admit` refuses instead, and the kubelet shows the reason and tries again.
"""

import time
from collections.abc import Collection, Mapping
from pathlib import Path

from mps_agent.inject.edits import ContainerEdits
from mps_agent.k8s.protos import deviceplugin_pb2 as api
from mps_agent.model.errors import AgentError
from mps_agent.model.limits import Limits
from mps_agent.model.status import State
from mps_agent.rundir.gate import gate_blocker
from mps_agent.sources.deviceplugin.tenants import KubeletTenants
from mps_agent.sources.deviceplugin.units import ResourceLayout, grant
from mps_agent.supervisor.desired import Desired
from mps_agent.supervisor.manager import GroupManager

VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
UNHEALTHY_AFTER = 5.0  # a pod that is admitted while its units are unhealthy fails for good
GATE_WAIT = 20.0  # the kubelet gives up after 30 s


class Allocator:
    """The allocator answers the kubelet's questions about the units of a node's groups."""

    def __init__(
        self,
        layout: ResourceLayout,
        manager: GroupManager,
        tenants: KubeletTenants,
        shm: Path | None,
    ) -> None:
        self._layout = layout
        self._groups = manager.groups
        self._tenants = tenants
        self._shm = shm
        self._up_at: dict[str, float] = {}

    def health(self, resource: str) -> dict[str, bool]:
        """Say, by UUID, whether each GPU that offers this resource is healthy."""
        now = time.monotonic()
        found = {}
        for uuid, group in self._groups.items():
            if self._layout.resource_for(group.desired.gpu) == resource:
                if group.status.state in (State.STARTING, State.READY, State.DEGRADED):
                    self._up_at[uuid] = now
                found[uuid] = now - self._up_at.get(uuid, float("-inf")) < UNHEALTHY_AFTER
        return found

    def devices(self, health: Mapping[str, bool]) -> api.ListAndWatchResponse:
        return api.ListAndWatchResponse(
            devices=[
                api.Device(ID=id, health="Healthy" if healthy else "Unhealthy")
                for uuid, healthy in health.items()
                for id in self._layout.units(self._groups[uuid].desired)
            ]
        )

    def allocate(self, ids: Collection[str]) -> api.ContainerAllocateResponse:
        try:
            desired, share = self._grant(ids)
        except AgentError:
            # No GPU at all, since a kubelet that has just started may skip the gate.
            return api.ContainerAllocateResponse(envs={VISIBLE_DEVICES: "void"})
        shm = str(self._shm) if self._shm else None
        pipe = str(desired.paths.pipe)
        return _response(ContainerEdits(share.variables(), pipe, shm, desired.gpu.uuid))

    async def admit(self, ids: Collection[str]) -> None:
        """Be the gate: wait until a container with these units would get its share, or refuse."""
        desired, share = self._grant(ids)
        pipe = desired.paths.pipe
        self._tenants.expect(ids)
        await self._tenants.refresh()
        await self._groups[desired.gpu.uuid].until(lambda: not gate_blocker(pipe, share), GATE_WAIT)
        if why := gate_blocker(pipe, share):
            raise AgentError(f"waiting for {desired.name}: {why}")

    def _grant(self, ids: Collection[str]) -> tuple[Desired, Limits]:
        return grant(ids, [group.desired for group in self._groups.values()])


def _response(edits: ContainerEdits) -> api.ContainerAllocateResponse:
    """Render the edits as the kubelet takes them."""
    mounts = [
        api.Mount(container_path=m.destination, host_path=m.source, read_only=m.read_only)
        for m in edits.mounts
    ]
    envs = {VISIBLE_DEVICES: str(edits.gpu_uuid), **edits.env}
    return api.ContainerAllocateResponse(envs=envs, mounts=mounts)
