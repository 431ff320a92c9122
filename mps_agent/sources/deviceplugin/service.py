"""`mps-agent device-plugin`: a host's supervisors, each with tenants and offered to the kubelet."""

import asyncio
import os
from pathlib import Path

from msgspec import Struct

from mps_agent.k8s.api import Api
from mps_agent.k8s.events import Events
from mps_agent.k8s.kubelet import Kubelet
from mps_agent.k8s.names import SHM
from mps_agent.k8s.tenancy import Tenancy
from mps_agent.k8s.watch import RESYNC, PodWatch
from mps_agent.linux.files import inode_of
from mps_agent.linux.logs import log
from mps_agent.linux.service import Background, Signals
from mps_agent.model.errors import UsageError
from mps_agent.model.paths import node_shm
from mps_agent.rundir.lock import ContainerMounts, make_shared
from mps_agent.sources.deviceplugin.allocator import Allocator
from mps_agent.sources.deviceplugin.endpoint import Endpoint
from mps_agent.sources.deviceplugin.tenants import KubeletTenants
from mps_agent.sources.deviceplugin.units import ResourceLayout
from mps_agent.sources.host.plan import Settings
from mps_agent.sources.host.run import Host
from mps_agent.supervisor.desired import Backend, Rules
from mps_agent.supervisor.group import Group
from mps_agent.supervisor.manager import GroupManager


class PluginSettings(Struct, frozen=True):
    host: Settings
    offer: ResourceLayout
    rules: Rules
    mounts: ContainerMounts
    kubelet_dir: Path
    shared_shm: bool


class Plugin:
    def __init__(self, settings: PluginSettings, driver: Backend) -> None:
        self._settings, self._driver = settings, driver
        self._kubelet = Kubelet(settings.kubelet_dir)
        if not self._kubelet.plugins.is_dir():
            raise UsageError(f"there is no {self._kubelet.plugins}. Check --kubelet-dir.")
        shm = _share_shm(settings) if settings.shared_shm else None
        self._api = api = _connect(settings.rules)
        self._events = Events(api) if api else None
        self._watch = (
            PodWatch(api, os.environ["NODE_NAME"], RESYNC, lambda _: True) if api else None
        )
        self._source = KubeletTenants(self._kubelet, self._watch, settings.shared_shm)
        self._allocator = Allocator(settings.offer, self._source, shm)
        self._endpoints: dict[str, Endpoint] = {}
        self._tasks = Background()

    async def run(self, signals: Signals) -> None:
        settings = self._settings
        self._tasks.run(self._source.run())
        if self._watch:
            self._tasks.run(self._watch.run())
        fleet = GroupManager(self._driver, settings.mounts, self._take_on)
        try:
            await Host(settings.host, lambda: settings.host, fleet).run(signals)
        finally:
            self._tasks.cancel()
            await asyncio.gather(*(endpoint.close() for endpoint in self._endpoints.values()))

    def _take_on(self, group: Group) -> None:
        settings, spec = self._settings, group.loop.spec
        tenancy = Tenancy(group, self._source, settings.rules, self._events, None)
        self._tasks.run(tenancy.run(self._api))
        self._allocator.add(group)
        if not settings.offer.units(spec):
            group.log.warning("%s is smaller than one chunk, so it offers none", spec.gpu)
        resource = settings.offer.resource_for(spec.gpu)
        if resource not in self._endpoints:
            self._endpoints[resource] = Endpoint(resource, self._allocator, self._kubelet)
            self._tasks.run(self._endpoints[resource].run())


def _connect(rules: Rules) -> Api | None:
    """Shares and the ceiling need only the kubelet."""
    try:
        if not os.environ.get("NODE_NAME"):
            raise UsageError("NODE_NAME is not set. Give it the node's name.")
        return Api()
    except UsageError as error:
        if rules.evict_after is not None or rules.cgroup_root:
            raise
        log.warning("no use by pod, violations or Events: %s", error)
        return None


def _share_shm(settings: PluginSettings) -> Path:
    """All servers run in this container, so the node's groups have one /dev/shm between them."""
    shm = node_shm(settings.host.root)
    if inode_of(shm) != inode_of(Path(SHM)):
        raise UsageError(
            f"--shared-shm needs the node's {shm} mounted at {SHM}, as the chart does."
        )
    make_shared(shm, settings.mounts)
    return shm
