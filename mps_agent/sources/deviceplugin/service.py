"""`mps-agent device-plugin` runs a group for each GPU, and offers it in units."""

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path

from mps_agent.k8s.api import Api
from mps_agent.k8s.events import Events
from mps_agent.k8s.kubelet import Kubelet
from mps_agent.k8s.pod import Metadata
from mps_agent.k8s.requests import RequestServer
from mps_agent.k8s.tenancy import TenantFollower, with_tenants
from mps_agent.k8s.watch import PodWatch
from mps_agent.linux.files import inode_of
from mps_agent.linux.logs import log
from mps_agent.linux.service import Signals
from mps_agent.linux.tasks import Tasks
from mps_agent.model.errors import UsageError
from mps_agent.model.gpu import Gpu
from mps_agent.model.paths import SHM_MOUNT, node_shm
from mps_agent.rundir.lock import make_shared
from mps_agent.rundir.shm import trim_if_nearly_full
from mps_agent.settings import PluginSettings, ReserveSettings
from mps_agent.sources.deviceplugin.allocator import Allocator
from mps_agent.sources.deviceplugin.endpoint import Endpoint
from mps_agent.sources.deviceplugin.tenants import KubeletTenants
from mps_agent.sources.deviceplugin.units import resource_layout
from mps_agent.supervisor.desired import Desired
from mps_agent.supervisor.group import Group
from mps_agent.supervisor.manager import Backend, GroupManager
from mps_agent.supervisor.plan import Plan, as_configured, make_plan


class Plugin:
    """This source takes its shares from the units that the kubelet gives to containers."""

    def __init__(self, settings: PluginSettings, backend: Backend) -> None:
        self._settings = settings
        self._backend = backend
        self._layout = resource_layout(settings)
        self._kubelet = Kubelet(settings.kubelet_dir)
        if not self._kubelet.plugins.is_dir():
            raise UsageError(f"there is no {self._kubelet.plugins}. Check --kubelet-dir.")
        shm = _share_shm(settings) if settings.shared_shm else None
        self._manager = GroupManager(backend)
        self._tasks = Tasks()
        self._api = _connect(settings)
        self._events = watch = None
        if self._api:
            self._events = Events(self._api)
            watch = PodWatch(self._api, os.environ["NODE_NAME"], ReserveSettings.resync.default)
            watch.start(self._tasks)
            if uid := os.getenv("POD_UID"):
                RequestServer(self._api, watch, uid, self._manager.groups.values).start(self._tasks)
        self._watch = watch
        self._tenants = KubeletTenants(self._kubelet, watch, settings.shared_shm)
        self._allocator = Allocator(self._layout, self._manager, self._tenants, shm)
        self._endpoints: dict[str, Endpoint] = {}

    async def run(self, signals: Signals) -> None:
        late_gpus = Tasks()
        self._tasks.keep("listing the kubelet's pods", self._tenants.run)
        if self._settings.shared_shm:
            self._tasks.keep("limiting the shared /dev/shm", self._limit_shm)
        try:
            await signals.race(self._start(late_gpus))
            await signals.until_stopped()
            late_gpus.cancel()
            await self._manager.close(self._settings.drain_timeout, signals)
        finally:
            self._tasks.cancel()
            await asyncio.gather(*(endpoint.close() for endpoint in self._endpoints.values()))

    async def _start(self, late_gpus: Tasks) -> None:
        plan = await make_plan(self._settings, self._backend, self._desired)
        if self._settings.metrics_port:
            from mps_agent.supervisor.metrics import serve_group_metrics

            serve_group_metrics(self._settings, self._settings.metrics_port, self._tasks)
        self._offer(self._manager.start(plan.desired()))
        late_gpus.keep("adding GPUs", lambda: self._add_late_gpus(plan))

    def _own_pod(self) -> Metadata | None:
        pod = self._watch.pods.get(os.getenv("POD_UID", "")) if self._watch else None
        return pod.metadata if pod else None

    async def _limit_shm(self) -> None:
        while True:
            await asyncio.sleep(2)
            await trim_if_nearly_full(node_shm(self._settings.root), log)

    def _desired(self, gpus: Sequence[Gpu]) -> list[Desired]:
        settings = self._settings
        return [with_tenants(as_configured(g, "device-plugin", settings), settings) for g in gpus]

    async def _add_late_gpus(self, plan: Plan) -> None:
        while True:
            await asyncio.sleep(1)
            self._offer(self._manager.start_missing(plan.desired()))

    def _offer(self, groups: Sequence[Group]) -> None:
        for group in groups:
            gpu = group.desired.gpu
            gpus = self._backend.gpus
            TenantFollower(
                group, self._tenants, self._settings, gpus, self._events, self._own_pod
            ).start(self._api)
            if not self._layout.units(group.desired):
                log.warning("%s is smaller than one chunk, so it offers none", gpu)
            resource = self._layout.resource_for(gpu)
            if resource not in self._endpoints:
                self._endpoints[resource] = Endpoint(resource, self._allocator, self._kubelet)
                self._tasks.keep(f"offering {resource}", self._endpoints[resource].run)


def _connect(settings: PluginSettings) -> Api | None:
    """Connect to the API server if that is possible. Shares and ceiling need only the kubelet."""
    try:
        if not os.environ.get("NODE_NAME"):
            raise UsageError("NODE_NAME is not set. Give it the node's name.")
        return Api()
    except UsageError as error:
        if settings.on_violation == "evict" or settings.driver_totals:
            raise
        log.warning("no use by pod, violations or Events: %s", error)
        return None


def _share_shm(settings: PluginSettings) -> Path:
    """Prepare the one /dev/shm of the node's groups, whose servers all run in this container."""
    shm = node_shm(settings.root)
    if inode_of(shm) != inode_of(Path(SHM_MOUNT)):
        raise UsageError(
            f"--shared-shm needs the node's {shm} mounted at {SHM_MOUNT}, as the chart does."
        )
    make_shared(shm, settings.selinux_label)
    return shm
