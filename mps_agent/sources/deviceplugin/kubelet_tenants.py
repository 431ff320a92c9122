"""The kubelet lists tenants by name, and the API server adds their UIDs."""

import asyncio
from collections.abc import Collection, Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from mps_agent.k8s.kubelet import Kubelet
from mps_agent.k8s.pod import Container, Metadata, Pod, parse_quantity
from mps_agent.k8s.watch import TRUST_FOR, PodWatch
from mps_agent.linux.clock import clock
from mps_agent.model.codes import ViolationKind
from mps_agent.model.errors import AgentError
from mps_agent.model.limits import Limits
from mps_agent.service.deadlines import Changes
from mps_agent.service.logs import FailureLog, log
from mps_agent.sources.deviceplugin.units import by_home, grant, home, is_unit, share_of, whole_gpus
from mps_agent.supervisor.desired import Desired, Tenancy
from mps_agent.tenancy.containers import has_own_shm, overrides, own_pipe
from mps_agent.tenancy.node_agent import NodeAgent
from mps_agent.tenancy.source import (
    SET_SHARED_SHM,
    Findings,
    as_tenant,
    kai_only_annotations,
    pod_violation,
    tenancy_of,
)

POLL_INTERVAL = 2.0
WATCH_LAG = 0.5  # the kubelet admits no other pod meanwhile
EXPECT_FOR = 600.0  # the kubelet never lists an init container, nor says when it has ended


class ContainerUnits(Struct, frozen=True, order=True):
    namespace: str
    pod: str
    container: str
    ids: frozenset[str]
    homes: frozenset[str]  # the groups and GPUs that the ids name


class Holder(Struct, frozen=True):
    """The container that has some units, as far as it is known."""

    all_ids: Collection[str]
    containers: list[Container] = []  # with the init containers that use the same units
    uid: int | None = None


class KubeletTenants:
    """Polls the kubelet's pod resources API."""

    shared_shm_cure = SET_SHARED_SHM

    def __init__(self, kubelet: Kubelet, watch: PodWatch | None, agent: NodeAgent) -> None:
        self._kubelet = kubelet
        self._watch = watch
        self._agent = agent
        self.changes = watch.changes if watch else Changes()
        self._holders: list[ContainerUnits] = []
        self._unlisted: dict[frozenset[str], float] = {}  # and until when each counts
        self._listed_at = float("-inf")
        self._asking = asyncio.Lock()  # so that an older list never replaces a newer one
        self._failure_log = FailureLog(log, "listing the kubelet's pods")

    @property
    def known(self) -> bool:
        return clock() - self._listed_at < TRUST_FOR

    @property
    def fresh(self) -> bool:
        recent = clock() - self._listed_at < 2 * POLL_INTERVAL
        return recent and self._watch is not None and self._watch.connected

    def tenancy(self, group: Desired) -> Tenancy:
        expected = [share for ids in self._unlisted if (share := share_of(ids, group))]
        homes = {home(each.desired) for each in self._agent.groups.values()}
        for_node = self._agent.reports_for_node(group)
        own = [
            holder
            for holder in self._holders
            if home(group) in holder.homes or (for_node and homes.isdisjoint(holder.homes))
        ]
        in_order = sorted(
            self._with_pods(own), key=lambda each: each[1].metadata.creation_timestamp
        )
        findings = (found for each in in_order for found in self._examine(group, *each))
        return tenancy_of(findings, self.known, expected)

    def holder_of(self, ids: Collection[str]) -> Holder:
        listed = (holder for holder in self._holders if holder.ids.issuperset(ids))
        for holder, pod, container in self._with_pods(listed):
            users = _with_its_init_containers(container, pod)
            return Holder(holder.ids, users, pod.uid_of(container))
        return Holder(ids)

    async def sizes_after_init(self, resource: str, size: int) -> list[int]:
        """If an init container asks for this many units, return what its pod's others ask for.

        The kubelet does not say whose request it is, so this goes by the pods that it has yet to
        start. The watch may be a moment behind the kubelet.
        """
        if not (watch := self._watch):
            return []

        def asks(container: Container) -> int:
            return int(parse_quantity(str(container.resources.limits.get(resource, 0))) or 0)

        def candidates() -> list[Pod]:
            new = (p for p in watch.pods.values() if p.status.phase == "Pending")
            new = (p for p in new if not p.status.container_statuses)
            return [pod for pod in new if size in map(asks, pod.all_containers)]

        await watch.changes.until(candidates, WATCH_LAG if watch.connected else 0)
        with_init = (p for p in candidates() if size in map(asks, p.spec.init_containers))
        sizes = ([asks(each) for each in pod.all_containers] for pod in with_init)
        later = max(sizes, key=max, default=[])
        if later:
            later.remove(size)
        return later

    def expect(self, ids: Collection[str]) -> None:
        """Cover the share of a container with these units, which is about to start."""
        self._unlisted[frozenset(ids)] = clock() + EXPECT_FOR
        self.changes.announce()

    async def refresh(self) -> None:
        async with self._asking:
            try:
                reply = await self._kubelet.pod_resources()
            except AgentError as error:
                self._failure_log.failed(error)
                return
        self._failure_log.worked()
        self._holders = sorted(
            ContainerUnits(pod.namespace, pod.name, container.name, ids, frozenset(by_home(ids)))
            for pod in reply.pod_resources
            for container in pod.containers
            if (ids := frozenset(i for d in container.devices for i in d.device_ids if is_unit(i)))
        )
        self._listed_at = now = clock()
        listed = {holder.ids for holder in self._holders}
        self._unlisted = {
            ids: until for ids, until in self._unlisted.items() if until > now and ids not in listed
        }
        self.changes.announce()

    def _with_pods(
        self, holders: Iterable[ContainerUnits]
    ) -> Iterator[tuple[ContainerUnits, Pod, Container]]:
        """Yield each holder with its pod and container, as far as the API server has shown them."""
        seen = self._watch.pods.values() if self._watch else ()
        pods = {(pod.metadata.namespace, pod.metadata.name): pod for pod in seen}
        for holder in holders:
            unseen = Pod(Metadata(holder.pod, holder.namespace))
            pod = pods.get((holder.namespace, holder.pod), unseen)
            named = (each for each in pod.all_containers if each.name == holder.container)
            if not pod.finished:  # kubelets before 1.34 go on listing it
                yield holder, pod, next(named, Container(holder.container))

    def _examine(
        self, group: Desired, holder: ContainerUnits, pod: Pod, container: Container
    ) -> Findings:
        if whole_gpus(holder.ids, (each.desired for each in self._agent.groups.values())):
            return [as_tenant(pod, False, Limits(group.gpu.memory_mib), container, whole_pod=False)]
        try:
            _, share = grant(holder.ids, [group])
        except AgentError as error:
            return [pod_violation(ViolationKind.NOT_A_TENANT, pod, error)]
        offered = self._agent.shares_shm(group.gpu)
        hides_shm = offered and has_own_shm(container)
        tenant = as_tenant(pod, True, share, container, whole_pod=False)
        tenant = replace(tenant, shares_shm=offered and not hides_shm, hides_shm=hides_shm)
        tenant = replace(tenant, ignored=kai_only_annotations(pod))
        problems = [*overrides(container, share, group.gpu.uuid)]
        problems += filter(None, map(own_pipe, _with_its_init_containers(container, pod)[1:]))
        return [tenant, *(pod_violation(ViolationKind.OVERRIDDEN, pod, each) for each in problems)]


def _with_its_init_containers(container: Container, pod: Pod) -> list[Container]:
    """Add the init containers that have a container's units first, and are never listed."""
    resources = {name for name in container.resources.limits if "/" in name}
    others = (each for each in pod.spec.init_containers if each is not container)
    return [container, *(each for each in others if resources & each.resources.limits.keys())]
