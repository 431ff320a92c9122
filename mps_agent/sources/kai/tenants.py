"""Under KAI, a group's tenants are the pods that carry its label."""

from collections.abc import Sequence

from msgspec.structs import replace

from mps_agent.k8s.pod import Container, Pod
from mps_agent.k8s.tenants import TenantCache, as_tenant
from mps_agent.k8s.watch import PodWatch
from mps_agent.model.errors import UsageError
from mps_agent.model.limits import Limits
from mps_agent.sources.kai.sharing import entitlement, gpu_container
from mps_agent.supervisor.desired import Desired, Tenant


class KaiTenants:
    """This `TenantSource` reads tenants from a watch on the node's pods."""

    def __init__(self, watch: PodWatch, own: Pod) -> None:
        self._watch = watch
        self._own = str(own)
        self._cache = TenantCache(lambda pod, group: [_tenant(pod, group)])
        self.changes = watch.changes

    @property
    def known(self) -> bool:
        return self._watch.known

    @property
    def fresh(self) -> bool:
        return self._watch.connected

    def tenants(self, group: Desired) -> Sequence[Tenant]:
        # By name, which also leaves out a predecessor or successor of this reservation.
        others = (pod for pod in self._watch.pods.values() if str(pod) != self._own)
        return self._cache.tenants(others, group)

    def expected(self, group: Desired) -> Sequence[Limits]:
        return ()


def _tenant(pod: Pod, group: Desired) -> Tenant:
    granted = entitlement(pod, group.name, group.gpu.memory_mib, group.thread_rule)
    tenant = as_tenant(pod, granted.mps, granted.share, _container(pod), whole_pod=True)
    return replace(tenant, request_mib=granted.request_mib)


def _container(pod: Pod) -> Container:
    try:
        return gpu_container(pod)
    except UsageError:
        return Container()
