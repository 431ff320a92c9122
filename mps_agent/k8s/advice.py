"""This module works out which Events a tenant's owner should get. No I/O happens here."""

from collections.abc import Collection, Iterator, Sequence

from msgspec import Struct

from mps_agent.inject.edits import needs_shared_shm
from mps_agent.k8s import names
from mps_agent.model.gpu import too_few_sms
from mps_agent.model.reasons import Code
from mps_agent.model.status import GroupStatus
from mps_agent.supervisor.desired import Tenant

_RESTARTS = (Code.DAEMON_DIED, Code.DAEMON_HUNG, Code.SOCKET_GONE, Code.RESTART_REQUESTED)
_REASONS: dict[str, str] = {
    Code.GPU_FAULT: "MpsFault",
    **dict.fromkeys(_RESTARTS, "MpsDaemonRestarted"),
}


class Notice(Struct, frozen=True):
    """A notice is advice on how a pod is set up, which it gets as an Event."""

    pod_uid: str
    reason: str
    message: str


def event_reason(code: str) -> str:
    """Return the reason of the Kubernetes Event for an event's code."""
    return _REASONS.get(code, f"Mps{code}")


def notices(
    tenants: Sequence[Tenant], status: GroupStatus, waiting: Collection[str]
) -> Iterator[Notice]:
    """Yield what is due. `waiting` has the UIDs of pods with a client in the daemon's queue."""
    first_user = next((t.run_as_user for t in tenants if t.mps and t.run_as_user is not None), None)
    one_uid_at_a_time = status.daemon_pid and not status.multi_user
    for tenant in (tenant for tenant in tenants if tenant.mps):
        if needs_shared_shm(status.gpu.driver_version) and not tenant.shares_shm:
            cure = (
                f'Recreate the pod with the annotation {names.SHARED_SHM}: "true"'
                if status.source == "reserve"
                else "Set the chart's tenants.sharedShm"
            )
            message = (
                f"On driver {status.gpu.driver_version}, an MPS client needs the same /dev/shm as "
                f"its server. {cure}, or use driver 580 or later."
            )
            yield Notice(tenant.uid, "MpsNeedsSharedShm", message)
        if why := too_few_sms(tenant.share.thread_percentage, status.gpu.sms):
            yield Notice(tenant.uid, "MpsTooFewThreads", why)
        if tenant.uid in waiting or (
            one_uid_at_a_time and tenant.run_as_user not in (None, first_user)
        ):
            message = (
                "MPS serves one uid at a time here, so this pod's CUDA calls wait while another "
                "uid uses the GPU. Give all MPS pods the same runAsUser, or use multi-user mode "
                "(driver 555 or later)."
            )
            yield Notice(tenant.uid, "MpsUidMustWait", message)
