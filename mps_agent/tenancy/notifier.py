"""Tells pods, through Kubernetes Events, what concerns them in their group."""

import functools
from collections import deque
from collections.abc import Callable, Iterator

from mps_agent.inject import needs_shared_shm
from mps_agent.k8s.pod import Metadata
from mps_agent.k8s.pod_events import PodEvents
from mps_agent.linux.cgroups import placement_of
from mps_agent.linux.clock import clock
from mps_agent.model.codes import Code, ViolationKind
from mps_agent.model.events import ROUTINE, Event, event_reason, violation_code
from mps_agent.model.gpu import too_few_sms
from mps_agent.model.paths import SHM_MOUNT
from mps_agent.model.status import GroupStatus
from mps_agent.model.text import listing, sentences
from mps_agent.supervisor.desired import Desired, Tenant
from mps_agent.supervisor.group import Group
from mps_agent.supervisor.incidents import of_violation

POST_WITHIN = 150.0  # long enough for two bursts to pass
MAX_DUE = 1000
AT_LIMIT = 0.95  # allocations fail before the last MiB is taken
LOOK_INTERVAL = 2.0
_OWN_POD = ""  # in place of a tenant's name
# These can come and go for as long as the pod lives.
_ONCE_FOR_EACH_POD = {
    violation_code(kind)
    for kind in ViolationKind
    if kind not in (ViolationKind.CUT_OFF, ViolationKind.NO_DAEMON)
}


def advice(
    tenant: Tenant, status: GroupStatus, must_wait: bool, shm_cure: str
) -> Iterator[tuple[Code, str]]:
    """Yield why an MPS pod must wait or is badly set up. `must_wait` means: for another uid."""

    def with_cure(code: Code, cause: str, cure: str = "") -> tuple[Code, str]:
        return code, sentences(cause, cure or code.cure)

    works = any((c.namespace, c.pod) == (tenant.namespace, tenant.name) for c in status.clients)
    if status.takes_work is False and status.reason and not works:
        cause = f"The GPU takes no new work, so this pod must wait: {status.reason}"
        yield with_cure(Code.NO_NEW_WORK, cause, status.advice)
    if needs_shared_shm(driver := status.gpu.driver_version) and not tenant.shares_shm:
        cause = f"On driver {driver}, an MPS client needs the same /dev/shm as its server"
        cure = "Remove the pod's own /dev/shm" if tenant.hides_shm else shm_cure
        yield with_cure(Code.NEEDS_SHARED_SHM, cause, f"{cure}, or use driver 580 or later.")
    if SHM_MOUNT in tenant.replaced:
        cause = (
            "The pod's own /dev/shm was replaced by that of its MPS server, which the other pods "
            "on its GPU can read too"
        )
        yield with_cure(Code.SHM_REPLACED, cause)
    if names := [name for name in tenant.replaced if name != SHM_MOUNT]:
        cause = f"The pod's own {listing(names, 120)} was replaced by its share ({tenant.share})"
        yield with_cure(Code.VARIABLE_REPLACED, cause)
    if tenant.ignored:
        cause = f"The pod's {listing(tenant.ignored)} counts only under KAI"
        yield with_cure(Code.ANNOTATION_IGNORED, cause)
    if at_limit := _at_limit(tenant, status):
        yield with_cure(Code.AT_LIMIT, at_limit)
    if why := too_few_sms(tenant.share.thread_percentage, status.gpu.sms):
        yield with_cure(Code.TOO_FEW_THREADS, why.cause, why.cure)
    if must_wait:
        cause = "MPS serves one uid at a time here, so this pod's CUDA calls wait for other uids"
        yield with_cure(Code.UID_MUST_WAIT, cause)


def _at_limit(tenant: Tenant, status: GroupStatus) -> str | None:
    """Say so if one of a tenant's processes holds nearly all that it may."""
    if not (part := (tenant.share.memory_mib or 0) // tenant.options.processes):
        return None
    for client in status.clients:
        is_own = (client.namespace, client.pod) == (tenant.namespace, tenant.name)
        limit = min(part, client.share_mib or part)
        used = client.memory_mib or 0
        if is_own and tenant.container in (None, client.container) and used >= AT_LIMIT * limit:
            return (
                f"A process of container {client.container} holds {used} of the {limit} MiB of GPU "
                "memory that it may use. Beyond that it runs out of memory, even on an idle GPU"
            )
    return None


class Notifier:
    def __init__(
        self, group: Group, events: PodEvents, own_pod: Callable[[], Metadata | None], shm_cure: str
    ) -> None:
        self._group = group
        self._events = events
        self._own_pod = own_pod
        self._shm_cure = shm_cure
        # By name, with when it was last seen: an evicted pod may be gone before its Event is due.
        self._pods: dict[str, tuple[Metadata, float]] = {}
        self._due: deque[tuple[Event, str, float]] = deque(maxlen=MAX_DUE)

    async def run(self) -> None:
        """Post at once for a new event or tenant, and look again for what was held back."""
        group = self._group
        while True:
            self._post_events()
            self._advise()
            await group.until(functools.partial(self._has_news, group.desired), LOOK_INTERVAL)

    def _has_news(self, before: Desired) -> bool:
        return bool(self._group.events.unposted) or self._group.desired is not before

    def _advise(self) -> None:
        status = self._group.status
        waiting = {at.pod_uid for at in map(placement_of, status.waiting_clients) if at}
        tenants = [tenant for tenant in self._group.desired.tenants if tenant.mps]
        uids = [tenant.run_as_user for tenant in tenants if tenant.run_as_user is not None]
        others = set(uids) - set(uids[:1]) if status.daemon_pid and not status.multi_user else ()
        for tenant in (tenant for tenant in tenants if tenant.uid):
            must_wait = tenant.uid in waiting or tenant.run_as_user in others
            pod, _ = self._pods[str(tenant)]
            for code, message in advice(tenant, status, must_wait, self._shm_cure):
                self._events.post(pod, event_reason(code), message, once=True)
        # Events expire, and a pod's owner may have no other way to see a violation that lasts.
        for each in status.violations:
            if (seen := self._pods.get(f"{each.namespace}/{each.pod}")) and not self._due:
                reason = event_reason(of_violation(each).code)
                self._events.post(seen[0], reason, str(each), once=True)

    def _post_events(self) -> None:
        """Post the group's events on the pods that they concern, or else on the agent's own."""
        now = clock()
        self._pods = {
            name: seen for name, seen in self._pods.items() if now < seen[1] + POST_WITHIN
        }
        for tenant in self._group.desired.tenants:
            if tenant.uid:
                self._pods[str(tenant)] = Metadata(tenant.name, tenant.namespace, tenant.uid), now
        for each in self._group.status.violations:  # its pod need not be a tenant
            if each.namespace and each.pod and each.pod_uid:
                pod = Metadata(each.pod, each.namespace, each.pod_uid)
                self._pods[f"{each.namespace}/{each.pod}"] = pod, now
        while self._group.events.unposted:
            event = self._group.events.unposted.popleft()
            self._due.extend((event, name, now) for name in event.pods or [_OWN_POD])
        for _ in range(len(self._due)):
            event, name, since = self._due.popleft()
            # A new agent may not have seen the pod yet, and a burst of Events is held back.
            about = self._own_pod() if name == _OWN_POD else self._pods.get(name, (None,))[0]
            if not (about and self._post(about, event)) and now < since + POST_WITHIN:
                self._due.append((event, name, since))

    def _post(self, pod: Metadata, event: Event) -> bool:
        """Post an Event. False means: try again."""
        warning = event.code not in ROUTINE
        once = event.code in _ONCE_FOR_EACH_POD
        posted = self._events.post(pod, event_reason(event.code), event.message, warning, once)
        # A tenant must hear of it, but the agent's pod can do without.
        return posted or not event.pods
