"""`mps-agent dra` runs a group for each GPU, and publishes it as a device with capacity."""

import asyncio
import contextlib
import os

from mps_agent.k8s.api import Api, ApiError
from mps_agent.k8s.kubelet import Registration
from mps_agent.model.gpu import Gpu
from mps_agent.model.settings import DraSettings
from mps_agent.service.lifecycle import Signals
from mps_agent.sources.dra.claim_tenants import ClaimTenants
from mps_agent.sources.dra.preparer import Preparer
from mps_agent.sources.dra.slices import SlicePublisher
from mps_agent.sources.dra.specs import ClaimFiles, SpecKeeper
from mps_agent.supervisor.group import Group
from mps_agent.supervisor.root import Backend
from mps_agent.tenancy.node_agent import NodeAgent, node_name, node_pods

API_PATIENCE = 2.0
HAND_OVER_PATIENCE = 3.0


class DraDriver:
    """This source takes its shares from the capacity that the scheduler allocates to claims."""

    def __init__(self, settings: DraSettings, backend: Backend) -> None:
        self._settings = settings
        self._agent = NodeAgent("dra", settings, backend, runtime_reads_cdi=True)
        self._registration: Registration | None = None
        self._publisher: SlicePublisher | None = None  # once it publishes

    async def run(self, signals: Signals) -> None:
        try:
            await self._agent.run(signals, self._connect, self._take_calls, self._finish_calls)
        finally:
            if self._registration:
                await self._registration.close()
            if self._publisher:
                with contextlib.suppress(ApiError, TimeoutError):
                    await asyncio.wait_for(self._publisher.withdraw(), API_PATIENCE / 4)

    async def _take_calls(self) -> None:
        """Register beside the old pod. The kubelet repeats a failed call only after a minute."""
        if registration := self._registration:
            registration.start(self._agent.tasks)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(registration.registered.wait(), HAND_OVER_PATIENCE)

    async def _finish_calls(self) -> None:
        if self._registration:
            await self._registration.close(HAND_OVER_PATIENCE)

    async def _connect(self) -> None:
        agent, settings = self._agent, self._settings
        node = node_name()
        api = Api()
        watch = node_pods(api)
        tenants = ClaimTenants(api, watch, agent, settings)
        specs = SpecKeeper(agent, tenants, ClaimFiles(settings.cdi_dirs[-1], settings.root))
        preparer = Preparer(api, watch, agent, tenants, specs)
        publisher = SlicePublisher(api, node, self._healthy_gpus)
        services = [preparer.service()]
        self._registration = registration = Registration(
            settings.kubelet_dir,
            "DRAPlugin",
            "v1.DRAPlugin",
            services,
            os.getenv("POD_UID", "")[:8],
        )
        # The tenants of an adopted group must be followed, whatever the cluster lacks.
        if not agent.manager.adopted:
            with contextlib.suppress(ApiError, TimeoutError):  # the publisher checks again
                await asyncio.wait_for(publisher.check_cluster(), API_PATIENCE)

        def offer(group: Group) -> None:
            """Begin once there are groups, or a restart would withdraw every GPU for a moment."""
            if not self._publisher:
                self._publisher = publisher
                registration.start(agent.tasks)
                agent.tasks.keep("keeping the CDI specs", specs.run)
                publisher.start(agent.tasks, registration.registered)

        agent.tasks.keep("reading the pods' claims", tenants.run)
        agent.serve(api, watch, tenants, offer)

    def _healthy_gpus(self) -> list[Gpu]:
        groups = self._agent.groups.values()
        return [group.desired.gpu for group in groups if group.status.takes_work]
