"""Under KAI, a group's tenants are the node's pods that have its label."""

from msgspec.structs import replace

from mps_agent.inject import needs_shared_shm
from mps_agent.k8s.pod import Container, Pod
from mps_agent.k8s.watch import PodWatch
from mps_agent.model.codes import ViolationKind
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.paths import SHM_MOUNT
from mps_agent.sources.kai import names
from mps_agent.sources.kai.sharing import (
    asked_for_mps,
    entitlement,
    gpu_container,
    on_another_gpu,
    wired_options,
)
from mps_agent.supervisor.desired import Desired, Tenancy
from mps_agent.tenancy.containers import LIMIT_VARIABLES
from mps_agent.tenancy.source import Findings, TenantCache, as_tenant, pod_violation, tenancy_of

_NO_SHARE = AgentError(
    "the pod asks for MPS, but its annotations give it no share of this group",
    "Delete it, and create it again.",
)


class KaiTenants:
    """Reads tenants from a watch on the node's pods."""

    shared_shm_cure = f'Recreate the pod with the annotation {names.SHARED_SHM}: "true"'

    def __init__(self, watch: PodWatch, own: Pod) -> None:
        self._watch = watch
        self._own = str(own)
        self._cache = TenantCache(_examine)
        self.changes = watch.changes

    @property
    def fresh(self) -> bool:
        return self._watch.connected

    def tenancy(self, group: Desired) -> Tenancy:
        # By name, which also leaves out a predecessor or successor of this reservation.
        others = (pod for pod in self._watch.pods.values() if str(pod) != self._own)
        return tenancy_of(self._cache.findings(others, group), self._watch.known)


def _examine(pod: Pod, group: Desired) -> Findings:
    granted = entitlement(pod, group.name, group.gpu.memory_mib, group.thread_rule)
    elsewhere = on_another_gpu(pod, group.gpu.uuid)
    container = _container(pod)
    shares_shm = _shares_shm(pod, container, group.gpu.driver_version)
    noted = pod.metadata.annotations.get(names.REPLACED, "").split(",")
    replaceable = (*LIMIT_VARIABLES, SHM_MOUNT) if shares_shm else LIMIT_VARIABLES
    yield replace(
        as_tenant(pod, granted.mps and not elsewhere, granted.share, container, whole_pod=True),
        request_mib=granted.request_mib,
        shares_shm=shares_shm,
        options=wired_options(pod),
        replaced=tuple(name for name in replaceable if name in noted),
    )
    if elsewhere:
        yield pod_violation(ViolationKind.WRONG_GPU, pod, elsewhere)
    elif asked_for_mps(pod) and not granted.mps:
        yield pod_violation(ViolationKind.NOT_A_TENANT, pod, _NO_SHARE)


def _shares_shm(pod: Pod, container: Container, driver_version: str | None) -> bool:
    """Say whether a container has its server's /dev/shm, as the CSI driver decides that."""
    at_shm = {each.name for each in container.volume_mounts if each.mount_path == SHM_MOUNT}
    for volume in pod.spec.volumes:
        if volume.name in at_shm.intersection((names.VOLUME, names.SHM_VOLUME)):
            attributes = volume.csi.volume_attributes if volume.csi else {}
            if attributes.get(names.DIRECTORY_ATTRIBUTE, "").startswith(names.SHM_IF_NEEDED):
                return needs_shared_shm(driver_version)
            return True
    return False


def _container(pod: Pod) -> Container:
    try:
        return gpu_container(pod)
    except UsageError:
        return Container()
