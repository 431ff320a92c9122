"""This module tells pods, through Kubernetes Events, what concerns them in their group."""

import functools
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence

from mps_agent.inject import needs_shared_shm
from mps_agent.k8s.pod import Metadata
from mps_agent.k8s.pod_events import PodEvents
from mps_agent.linux.cgroups import placement_of
from mps_agent.linux.clock import clock
from mps_agent.model.events import ROUTINE, Event, event_reason, violation_code
from mps_agent.model.gpu import too_few_sms
from mps_agent.model.paths import SHM_MOUNT
from mps_agent.model.status import GroupStatus, ViolationKind
from mps_agent.model.text import listing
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
    tenants: Sequence[Tenant], status: GroupStatus, waiting: Collection[str], shm_cure: str
) -> Iterator[Event]:
    """Yield why pods must wait or are badly set up. `waiting` has the UIDs of queued pods."""
    first_user = next((t.run_as_user for t in tenants if t.mps and t.run_as_user is not None), None)
    one_uid_at_a_time = status.daemon_pid and not status.multi_user
    working = {f"{client.namespace}/{client.pod}" for client in status.clients}
    for tenant in (tenant for tenant in tenants if tenant.mps and tenant.uid):
        pods = [str(tenant)]
        if status.takes_work is False and status.reason and str(tenant) not in working:
            message = f"The GPU takes no new work, so this pod must wait: {status.explanation}"
            yield Event.of("NoNewWork", message, pods=pods)
        if needs_shared_shm(status.gpu.driver_version) and not tenant.shares_shm:
            cure = "Remove the pod's own /dev/shm" if tenant.hides_shm else shm_cure
            message = (
                f"On driver {status.gpu.driver_version}, an MPS client needs the same /dev/shm as "
                f"its server. {cure}, or use driver 580 or later."
            )
            yield Event.of("NeedsSharedShm", message, pods=pods)
        if SHM_MOUNT in tenant.replaced:
            message = (
                "The pod's own /dev/shm was replaced by that of its MPS server, which the other "
                "pods on its GPU can read too. Drivers from 580 do not need that."
            )
            yield Event.of("ShmReplaced", message, pods=pods)
        if variables := [name for name in tenant.replaced if name != SHM_MOUNT]:
            message = (
                f"The pod's own {listing(variables, 120)} was replaced by its share "
                f"({tenant.share}). To lower a limit, set its variable in the container's command, "
                "as in `env NAME=VALUE PROGRAM`."
            )
            yield Event.of("VariableReplaced", message, pods=pods)
        if tenant.ignored:
            message = (
                f"The pod's {listing(tenant.ignored)} counts only under KAI. With DRA, use the "
                "claim's parameters. With the device plugin, set CUDA's own variables."
            )
            yield Event.of("AnnotationIgnored", message, pods=pods)
        if at_limit := _at_limit(tenant, status):
            yield Event.of("AtLimit", at_limit, pods=pods)
        if why := too_few_sms(tenant.share.thread_percentage, status.gpu.sms):
            yield Event.of("TooFewThreads", str(why), pods=pods)
        if tenant.uid in waiting or (
            one_uid_at_a_time and tenant.run_as_user not in (None, first_user)
        ):
            message = (
                "MPS serves one uid at a time here, so this pod's CUDA calls wait while another "
                "uid uses the GPU. Give all MPS pods the same runAsUser, or use multi-user mode "
                "(driver 555 or later)."
            )
            yield Event.of("UidMustWait", message, pods=pods)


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
                "memory that it may use. Beyond that it runs out of memory, even if the GPU has "
                "more. Ask for a larger share, or have the program plan with GPU_SHARE_MIB."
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
        for event in advice(self._group.desired.tenants, status, waiting, self._shm_cure):
            pod, _ = self._pods[event.pods[0]]
            self._events.post(pod, event_reason(event.code), event.message, once=True)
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
