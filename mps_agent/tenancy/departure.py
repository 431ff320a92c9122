"""Decides how long a DaemonSet's agent serves on after SIGTERM, if no pod takes over.

The next pod can be minutes away, so not having seen it proves nothing. Clients are ended only on
what a request has just read: no DaemonSet wants the node, or the node shuts down. A refusal is no
such evidence, since `helm uninstall` looks the same as a passing fault of the API server.

A node that no DaemonSet wants has its tenants evicted first, within their disruption budgets. That
is how they leave for a driver upgrade, since the GPU Operator does not know them for GPU pods.
"""

import asyncio
import math
from collections.abc import Collection, Iterable
from enum import Enum, auto
from urllib.parse import quote

from msgspec import Struct

from mps_agent.k8s import names
from mps_agent.k8s.api import Api, ApiError, ignoring, namespaced, pause_after, pod_path
from mps_agent.k8s.nodes import DaemonSet, Node, PodTemplate
from mps_agent.k8s.pod import Metadata, Pod
from mps_agent.k8s.watch import PodWatch
from mps_agent.linux.clock import clock
from mps_agent.model.codes import Reason
from mps_agent.service.logs import FailureLog, log
from mps_agent.supervisor.group import Group

CONFIRM_FOR = 15.0  # Helm changes one DaemonSet after another, and a node may be changing pools
VACANT_FOR = 15.0  # then this pod goes, since the next one may be waiting for its room
IDLE_FOR = 600.0  # with tenants but no client, while nothing shows whether a next pod will come
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 10.0


class Prospect(Enum):
    """What a look at the cluster has shown. Each value is a message and its cure."""

    UNKNOWN = (
        "the API server does not say whether another pod will take over",
        "Read the agent's log. After an uninstall, end the pods that use the GPUs.",
    )
    NOT_DELETED = (
        "its pod is not being replaced, so it ends when its clients have",
        "To replace it without harm to them, delete its pod.",
    )
    NO_POD_YET = (
        "the next pod is not on the node yet",
        "If that lasts, read the Events of the DaemonSet and its Pending pod, and check the "
        "node's taints.",
    )
    POD_STARTS = (
        "the next pod has not taken over yet",
        "If that lasts, read the new pod's log and Events, and run `helm rollback`.",
    )
    UNWANTED = (
        "no DaemonSet selects the node any more, so its tenants are evicted and its clients ended",
        "To keep them, restore the node's labels or the DaemonSet at once.",
    )
    SHUTDOWN = "the node is shutting down", ""


class Use(Enum):
    CLIENTS = auto()
    TENANTS = auto()  # as far as is known, they may be between two CUDA processes
    VACANT = auto()


class Ending(Enum):
    SERVE = auto()
    LEAVE = auto()  # without ending a client
    END_CLIENTS = auto()


class Stay(Struct, frozen=True):
    needed_at: float  # when there last was a reason to stay
    unwanted_since: float = math.inf  # every look since then has shown that


def decide(wait: Stay, prospect: Prospect, use: Use, now: float) -> tuple[Stay, Ending]:
    """Return the next state and step, after a look that has just been taken."""
    is_needed = (
        use is Use.CLIENTS
        or prospect is Prospect.POD_STARTS  # if that is broken, this agent serves until a rollback
        or (prospect is Prospect.NO_POD_YET and use is Use.TENANTS)
    )
    wait = Stay(
        needed_at=now if is_needed else wait.needed_at,
        unwanted_since=min(now, wait.unwanted_since) if prospect is Prospect.UNWANTED else math.inf,
    )
    if prospect is Prospect.SHUTDOWN or now >= wait.unwanted_since + CONFIRM_FOR:
        return wait, Ending.END_CLIENTS
    if is_needed:
        return wait, Ending.SERVE
    if prospect is Prospect.NOT_DELETED:  # the kubelet is waiting to start this container again
        return wait, Ending.LEAVE
    patience = VACANT_FOR if use is Use.VACANT else IDLE_FOR
    return wait, Ending.LEAVE if now >= wait.needed_at + patience else Ending.SERVE


def is_agent_pod(pod: Pod | PodTemplate, components: Collection[str]) -> bool:
    labels = pod.metadata.labels
    key, _, chart = names.CHART_SELECTOR.partition("=")
    return labels.get(key) == chart and labels.get(names.COMPONENT) in components


def use_of(groups: Collection[Group]) -> Use:
    if any(group.status.clients for group in groups):
        return Use.CLIENTS
    tenancies = (group.desired.tenancy for group in groups)
    is_vacant = all(t and t.known and not (t.tenants or t.expected) for t in tenancies)
    return Use.VACANT if is_vacant else Use.TENANTS


class Departure:
    """Looks at the cluster for `decide`, and makes way for the next pod."""

    def __init__(self, source: str, daemon_set: str | None, own_uid: str) -> None:
        self.cluster: tuple[Api, PodWatch] | None = None
        self._source = source
        self._daemon_set = daemon_set
        self._own_uid = own_uid
        self._replaced_pod: str | None = None
        self._upgrades_driver = False
        self._failure_log = FailureLog(log, "making way for the next pod")
        self._eviction_log = FailureLog(log, "leaving the node")

    async def wait(self, groups: Collection[Group]) -> Ending:
        """Return once the agent should end without a successor. `groups` is a live view."""
        began = clock()
        wait, said = Stay(needed_at=began), None
        while True:
            pause = min(FIRST_PAUSE + (clock() - began) / 30, LONGEST_PAUSE)
            try:
                prospect = await self._look(*self.cluster) if self.cluster else Prospect.UNKNOWN
            except ApiError as error:
                self._failure_log.failed(error)
                prospect = Prospect.POD_STARTS if self._sees_next_pod() else Prospect.UNKNOWN
                pause = max(pause, pause_after(error, 1))
            why = Reason(prospect.name.lower(), *prospect.value)
            if why != said:
                log.info("after SIGTERM: %s", why.message)
                said = why
            wait, step = decide(wait, prospect, use_of(groups), clock())
            pod = self._replaced_pod
            evicts = step is Ending.END_CLIENTS and prospect is Prospect.UNWANTED
            for group in groups:
                group.remark(
                    staying=why, replaced_pod=pod, awaits_successor=bool(pod), evicts_all=evicts
                )
            if evicts and self.cluster and await self._evict_tenants(self.cluster[0], groups):
                step = Ending.SERVE
            if step is Ending.END_CLIENTS or (step is Ending.LEAVE and await _are_idle(groups)):
                return step
            await asyncio.sleep(pause)

    async def _evict_tenants(self, api: Api, groups: Iterable[Group]) -> bool:
        """Evict the pods that will lose their GPU, and say whether there are any to wait for."""
        tenants = (tenant for group in groups for tenant in group.desired.tenants)
        doomed = [each for each in tenants if each.uid and (each.mps or self._upgrades_driver)]
        failures = []
        for tenant in (each for each in doomed if not each.leaving):
            try:
                with ignoring(404, 409):  # it has gone by itself
                    await api.evict(Metadata(tenant.name, tenant.namespace, tenant.uid))
                    log.info("evicted %s, since the agent leaves the node", tenant)
            except ApiError as error:
                if error.status == 403:  # the install gives no right to evict
                    return False
                failures.append(f"cannot evict {tenant}: {error}")
        self._eviction_log.about(failures)
        return bool(doomed)

    async def _look(self, api: Api, watch: PodWatch) -> Prospect:
        """Ask the API server. The watch only names our pod, or gives a reason to stay."""
        if not (seen := watch.pods.get(self._own_uid)):
            return Prospect.UNKNOWN
        namespace, name = seen.metadata.namespace, seen.metadata.name
        found = await api.list_pods(pod_path(namespace), fieldSelector=f"metadata.name={name}")
        is_deleted = all(pod.deleted for pod in found.items)
        if is_deleted:
            self._replaced_pod = str(seen)
            for pod in found.items:
                await self._step_out(api, pod)
        node = await api.call("GET", f"/api/v1/nodes/{quote(seen.spec.node_name)}", Node)
        self._upgrades_driver = node.upgrades_its_driver
        if node.is_shutting_down:
            return Prospect.SHUTDOWN
        if not is_deleted:
            return Prospect.NOT_DELETED
        listed = await api.list_all(namespaced("/apis/apps/v1", namespace, "daemonsets"), DaemonSet)
        if not any(each.may_want(node) for each in listed.items if self._is_ours(each)):
            return Prospect.UNWANTED
        return Prospect.POD_STARTS if self._sees_next_pod() else Prospect.NO_POD_YET

    def _is_ours(self, daemon_set: DaemonSet) -> bool:
        """Say whether its pod would take over. That of another pool does too."""
        is_own = daemon_set.metadata.name == self._daemon_set
        return is_own or is_agent_pod(daemon_set.spec.template, [self._source])

    def _sees_next_pod(self) -> bool:
        pods = self.cluster[1].pods if self.cluster and self.cluster[1].known else {}
        own = pods.get(self._own_uid)
        return own is not None and any(
            is_agent_pod(pod, [self._source])
            and pod.metadata.namespace == own.metadata.namespace
            and not (pod is own or pod.deleted or pod.finished)
            for pod in pods.values()
        )

    async def _step_out(self, api: Api, own: Pod) -> None:
        """Leave the DaemonSet, which makes no pod for a node that has one, even a deleted one.

        The autoscaler keeps a node for a pod without a controller, unless that is safe to evict.
        These are two writes, so that a policy which refuses the annotation stops no upgrade.
        """
        meta = own.metadata
        for part, key, value in (
            ("annotations", names.SAFE_TO_EVICT, "true"),
            ("labels", names.COMPONENT, names.REPLACED_AGENT),
        ):
            if getattr(meta, part).get(key) != value:
                patch = {"metadata": {"uid": meta.uid, part: {key: value}}}
                try:
                    await api.call("PATCH", pod_path(meta.namespace, meta.name), Pod, body=patch)
                except ApiError as error:
                    self._failure_log.failed(error)
                    if error.status not in (400, 403, 422):  # no policy's answer, so try again
                        return


async def _are_idle(groups: Iterable[Group]) -> bool:
    return all(await asyncio.gather(*(group.is_idle() for group in groups)))
