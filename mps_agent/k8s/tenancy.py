"""This module takes tenants' shares down to their group, and its findings out to them."""

from msgspec.structs import replace

from mps_agent.k8s.advice import notices
from mps_agent.k8s.api import Api
from mps_agent.k8s.events import Events
from mps_agent.k8s.eviction import Evictor
from mps_agent.k8s.pod import Metadata
from mps_agent.k8s.tenants import TenantSource
from mps_agent.k8s.totals import DriverTotals
from mps_agent.linux.cgroups import placement_of
from mps_agent.linux.logs import group_log
from mps_agent.linux.tasks import Tasks
from mps_agent.model.paths import ContainerMounts
from mps_agent.nvml.api import Gpus
from mps_agent.settings import TenantSettings
from mps_agent.supervisor.desired import Desired, Tenancy
from mps_agent.supervisor.group import Group


def with_tenants(desired: Desired, settings: TenantSettings) -> Desired:
    """Make a group one that containers mount, and whose tenants are not known yet."""
    tenancy = Tenancy(hold_down=settings.hold_down)
    return replace(desired, tenancy=tenancy, mounts=ContainerMounts(settings.selinux_label))


class TenantFollower:
    """The follower keeps one group's tenants current, posts their Events and enforces shares."""

    def __init__(
        self,
        group: Group,
        source: TenantSource,
        settings: TenantSettings,
        gpus: Gpus,
        events: Events | None,
        own_pod: Metadata | None = None,
    ) -> None:
        self._group = group
        self._source = source
        self._settings = settings
        self._events = events
        self._own_pod = own_pod
        self._evictor = Evictor(group, source, settings)
        self._totals = DriverTotals(group, gpus, settings.cgroup_root)
        self._told: set[tuple[str | None, str]] = set()
        self._restarts = 0

    def start(self, api: Api | None) -> None:
        tasks = Tasks(group_log(self._group.desired.name))
        events = self._events
        tasks.keep("following the tenants", self._follow, self._forget)
        if api and events and self._settings.on_violation == "evict":
            tasks.keep("evicting", lambda: self._evictor.run(api, events))
        if self._settings.driver_totals:
            tasks.keep("setting driver limits", self._totals.run)

    async def _follow(self) -> None:
        source = self._source
        while True:
            desired = self._group.desired
            tenants = tuple(
                replace(
                    tenant,
                    action=self._evictor.actions.get(tenant.uid),
                    driver_limit_mib=self._totals.limit_of(tenant),
                )
                for tenant in source.tenants(desired)
            )
            expected = tuple(source.expected(desired))
            tenancy = Tenancy(source.known, tenants, expected, self._settings.hold_down)
            self._group.update(replace(desired, tenancy=tenancy))
            if self._events:
                self._tell(self._events)
            await source.changes.next(timeout=1)

    def _forget(self) -> None:
        self._group.update(with_tenants(self._group.desired, self._settings))

    def _tell(self, events: Events) -> None:
        """Post an Event for each finding, once for each pod and reason."""
        status = self._group.status
        tenants = self._group.desired.tenants
        pods: dict[str | None, Metadata | None] = {None: self._own_pod}
        pods |= {t.uid: Metadata(t.name, t.namespace, t.uid) for t in tenants if t.uid}
        self._told = {key for key in self._told if key[0] in pods}
        waiting = {at.pod_uid for at in map(placement_of, status.waiting_clients) if at}
        for notice in notices(tenants, status, waiting):
            key = (notice.pod_uid, notice.reason)
            pod = pods.get(notice.pod_uid)
            if pod and key not in self._told and events.post(pod, notice.reason, notice.message):
                self._told.add(key)

        if self._own_pod and status.restarts > self._restarts:
            self._restarts = status.restarts
            causes = ", ".join(f"{n} {cause}" for cause, n in status.restart_causes.items())
            message = f"The daemon was replaced. So far: {causes}."
            events.post(self._own_pod, "MpsDaemonRestarted", message)
