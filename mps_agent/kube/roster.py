"""Where a group's tenants come from. Under KAI: the pods that carry its label."""

from collections.abc import Sequence
from typing import Protocol

from mps_agent.errors import UsageError
from mps_agent.kube import names
from mps_agent.kube.pod import Container, Pod
from mps_agent.kube.sharing import asked_for_mps, gpu_container, share_of
from mps_agent.kube.watch import PodWatch
from mps_agent.limits import Limits
from mps_agent.supervisor.spec import GroupSpec, Tenant
from mps_agent.system.waiting import Changes


class Roster(Protocol):
    @property
    def changes(self) -> Changes: ...

    @property
    def known(self) -> bool:
        """Recent enough to set a ceiling by."""

    @property
    def fresh(self) -> bool:
        """Recent enough to evict by."""

    def tenants(self, group: GroupSpec) -> Sequence[Tenant]:
        """Oldest first."""

    def expected(self, group: GroupSpec) -> Sequence[Limits]:
        """Shares that the ceiling must cover, though no tenant is listed for them."""


def as_tenant(pod: Pod, mps: bool, share: Limits, container: Container, whole_pod: bool) -> Tenant:
    meta = pod.metadata
    statuses = pod.status.container_statuses + pod.status.init_container_statuses
    uid = container.security_context.run_as_user
    return Tenant(
        meta.namespace,
        meta.name,
        meta.uid,
        mps,
        share,
        container=None if whole_pod else container.name,
        containers={s.id.rpartition("/")[2]: s.name for s in statuses if "running" in s.state},
        run_as_user=pod.spec.security_context.run_as_user if uid is None else uid,
        shares_shm=any(
            (m.name, m.mount_path) == (names.VOLUME, names.SHM) for m in container.volume_mounts
        ),
        leaving=pod.deleted,
    )


class KaiRoster:
    def __init__(self, watch: PodWatch, own: Pod) -> None:
        self._watch, self._own = watch, own
        self.changes = watch.changes

    @property
    def known(self) -> bool:
        return self._watch.known

    @property
    def fresh(self) -> bool:
        return self._watch.connected

    def tenants(self, group: GroupSpec) -> Sequence[Tenant]:
        # By name, which also leaves out a predecessor or successor of this reservation.
        pods = [p for p in self._watch.pods.values() if not p.finished and str(p) != str(self._own)]
        pods.sort(key=lambda pod: (pod.metadata.creation_timestamp, str(pod)))
        total = group.gpu.memory_mib
        return [
            as_tenant(p, asked_for_mps(p), share_of(p, total), _container(p), True) for p in pods
        ]

    def expected(self, group: GroupSpec) -> Sequence[Limits]:
        return ()


def _container(pod: Pod) -> Container:
    try:
        return gpu_container(pod)
    except UsageError:
        return Container()
