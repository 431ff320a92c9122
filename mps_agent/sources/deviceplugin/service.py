"""`mps-agent device-plugin` runs a group for each GPU, and offers it in units."""

import asyncio
import functools

from mps_agent.k8s.api import Api
from mps_agent.k8s.kubelet import Kubelet
from mps_agent.model.errors import UsageError
from mps_agent.model.gpu import Gpu
from mps_agent.model.settings import PluginSettings
from mps_agent.service.lifecycle import Signals
from mps_agent.service.logs import log
from mps_agent.sources.deviceplugin.endpoint import Allocator, Endpoint
from mps_agent.sources.deviceplugin.kubelet_tenants import POLL_INTERVAL, KubeletTenants
from mps_agent.sources.deviceplugin.units import resource_layout
from mps_agent.supervisor.group import Group
from mps_agent.supervisor.root import Backend
from mps_agent.tenancy.node_agent import NodeAgent, node_name, node_pods


class Plugin:
    """Takes its shares from the units that the kubelet gives to containers."""

    def __init__(self, settings: PluginSettings, backend: Backend) -> None:
        self._layout = resource_layout(settings)
        self._settings = settings
        self._kubelet = Kubelet(settings.kubelet_dir)
        self._agent = NodeAgent("device-plugin", settings, backend)
        self._endpoints: dict[str, Endpoint] = {}

    async def run(self, signals: Signals) -> None:
        try:
            await self._agent.run(signals, self._connect)
        finally:
            await asyncio.gather(*(endpoint.close() for endpoint in self._endpoints.values()))

    async def _connect(self) -> None:
        if not self._kubelet.plugins.is_dir():
            raise UsageError(f"there is no {self._kubelet.plugins}", "Check --kubelet-dir.")
        api = _api_if_possible(self._settings)
        watch = node_pods(api) if api else None
        tenants = KubeletTenants(self._kubelet, watch, self._agent)
        allocator = Allocator(self._layout, self._agent, tenants)
        self._agent.tasks.every("listing the kubelet's pods", POLL_INTERVAL, tenants.refresh)
        self._agent.serve(api, watch, tenants, lambda group: self._offer(group, allocator))

    def _offer(self, group: Group, allocator: Allocator) -> None:
        if not self._layout.units(group.desired):
            log.warning("%s is smaller than one chunk, so it offers none", group.desired.gpu)
        group.tasks.keep("offering the GPU", lambda: self._keep_endpoint(group, allocator))

    async def _keep_endpoint(self, group: Group, allocator: Allocator) -> None:
        """An adopted GPU has the last agent's model and size, until NVML has been asked."""
        while True:
            gpu = group.desired.gpu
            group.remark(units=self._layout.describe(gpu))
            if (resource := self._layout.resource_for(gpu)) not in self._endpoints:
                self._endpoints[resource] = Endpoint(resource, allocator, self._kubelet)
                self._endpoints[resource].start(self._agent.tasks)
            await group.until(functools.partial(_has_changed, group, gpu))


def _has_changed(group: Group, gpu: Gpu) -> bool:
    return group.desired.gpu != gpu


def _api_if_possible(settings: PluginSettings) -> Api | None:
    """Connect to the API server if that is possible. Shares and ceiling need only the kubelet."""
    try:
        node_name()
        return Api()
    except UsageError as error:
        asked_to_evict = "on_violation" in vars(settings) and settings.on_violation != "report"
        if asked_to_evict or settings.driver_totals:
            raise
        log.warning("no use by pod, violations or Events: %s", error)
        return None
