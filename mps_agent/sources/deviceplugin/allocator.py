"""What the kubelet is told: which units there are, what they give, and when a container may start.

A failed Allocate ends the pod, and a ReplicaSet would make another without end. So Allocate never
fails; `admit` refuses instead, and the kubelet shows the reason and tries again.
"""

import time
from collections.abc import Collection, Mapping
from pathlib import Path

from mps_agent.k8s.names import SHM
from mps_agent.k8s.protos import deviceplugin_pb2 as api
from mps_agent.model.errors import AgentError
from mps_agent.model.limits import PIPE_VARIABLE
from mps_agent.model.paths import PIPE_MOUNTS
from mps_agent.model.status import State
from mps_agent.rundir.gate import gate_blocker
from mps_agent.sources.deviceplugin.tenants import KubeletTenants
from mps_agent.sources.deviceplugin.units import ResourceLayout, grant
from mps_agent.supervisor.desired import GroupSpec
from mps_agent.supervisor.group import Group

VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
UNHEALTHY_AFTER = 5.0  # a pod that is admitted while its units are unhealthy fails for good
GATE_WAIT = 20.0  # the kubelet gives up after 30 s


class Allocator:
    def __init__(self, offer: ResourceLayout, source: KubeletTenants, shm: Path | None) -> None:
        self._offer, self._source, self._shm = offer, source, shm
        self._groups: dict[str, Group] = {}
        self._up_at: dict[str, float] = {}

    def add(self, group: Group) -> None:
        self._groups[group.name] = group

    def health(self, resource: str) -> dict[str, bool]:
        """By group."""
        now, found = time.monotonic(), {}
        for name, group in self._groups.items():
            if self._offer.resource_for(group.loop.spec.gpu) == resource:
                if group.status.state in (State.STARTING, State.READY, State.DEGRADED):
                    self._up_at[name] = now
                found[name] = now - self._up_at.get(name, float("-inf")) < UNHEALTHY_AFTER
        return found

    def devices(self, health: Mapping[str, bool]) -> api.ListAndWatchResponse:
        return api.ListAndWatchResponse(
            devices=[
                api.Device(ID=id, health="Healthy" if healthy else "Unhealthy")
                for name, healthy in health.items()
                for id in self._offer.units(self._groups[name].loop.spec)
            ]
        )

    def allocate(self, ids: Collection[str]) -> api.ContainerAllocateResponse:
        try:
            group, share = grant(ids, self._specs())
        except AgentError:
            # No GPU at all, since a kubelet that has just started may skip the gate.
            return api.ContainerAllocateResponse(envs={VISIBLE_DEVICES: "void"})
        where = {VISIBLE_DEVICES: group.gpu.uuid, PIPE_VARIABLE: PIPE_MOUNTS[0]}
        mounts = [
            api.Mount(container_path=path, host_path=str(group.paths.pipe), read_only=True)
            for path in PIPE_MOUNTS
        ]
        if self._shm:
            mounts.append(api.Mount(container_path=SHM, host_path=str(self._shm)))
        return api.ContainerAllocateResponse(envs=where | share.variables(), mounts=mounts)

    async def admit(self, ids: Collection[str]) -> None:
        """The gate."""
        spec, share = grant(ids, self._specs())
        pipe, group = spec.paths.pipe, self._groups[spec.paths.name]
        self._source.expect(ids)
        await self._source.refresh()
        await group.changes.until(lambda: not gate_blocker(pipe, share), GATE_WAIT)
        if why := gate_blocker(pipe, share):
            raise AgentError(f"waiting for {group.name}: {why}")

    def _specs(self) -> list[GroupSpec]:
        return [group.loop.spec for group in self._groups.values()]
