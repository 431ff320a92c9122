"""Why a tenant that was admitted may still fail on this node's driver. Pure."""

from collections.abc import Collection, Iterator, Sequence

from mps_agent.errors import UsageError
from mps_agent.groups.status import GroupStatus
from mps_agent.kube import names
from mps_agent.kube.pod import Container, Pod
from mps_agent.kube.sharing import gpu_container

OWN_SHM_SINCE = 580


def advice(
    tenants: Sequence[Pod], status: GroupStatus, waiting: Collection[str]
) -> Iterator[tuple[Pod, str, str]]:
    """Pod, reason and message, for MPS tenants oldest first. `waiting` holds pod UIDs."""
    driver = status.gpu.driver_version or ""
    major = driver.partition(".")[0]
    first_uid = None
    for pod in tenants:
        try:
            container = gpu_container(pod)
        except UsageError:
            continue
        if major.isdigit() and int(major) < OWN_SHM_SINCE and not _shares_shm(container):
            yield pod, "MpsNeedsSharedShm", (
                f"On driver {driver}, an MPS client needs the same /dev/shm as its server. "
                f'Recreate the pod with the annotation {names.SHARED_SHM}: "true", '
                "or use driver 580 or later."
            )  # fmt: skip
        uid = container.security_context.run_as_user
        uid = pod.spec.security_context.run_as_user if uid is None else uid
        first_uid = uid if first_uid is None else first_uid
        clashes = uid not in (None, first_uid) and status.daemon_pid and not status.multi_user
        if clashes or pod.metadata.uid in waiting:
            yield pod, "MpsUidMustWait", (
                "MPS serves one uid at a time here, so this pod's CUDA calls wait while another "
                "uid uses the GPU. Give all MPS pods the same runAsUser, or use multi-user mode "
                "(driver 555 or later)."
            )  # fmt: skip


def _shares_shm(container: Container) -> bool:
    return any((m.name, m.mount_path) == (names.VOLUME, names.SHM) for m in container.volume_mounts)
