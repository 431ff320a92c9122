"""`renew` replaces agents that are outdated, and reservations that have no MPS, one at a time.

KAI keeps a reservation for as long as its GPU has a pod, and packs new pods onto that GPU. So it
goes only if all of its pods go together. All such GPUs are closed first, so that no replacement
lands on the next one.
"""

import asyncio
import contextlib
import math
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Sequence

from msgspec import Struct

from mps_agent.k8s.api import ApiError, ignoring
from mps_agent.k8s.pod import Pod
from mps_agent.linux.clock import clock
from mps_agent.model.codes import Code
from mps_agent.model.errors import AgentError
from mps_agent.model.settings import ClusterSettings
from mps_agent.model.status import GroupStatus, State
from mps_agent.model.text import count, listing
from mps_agent.service.tasks import all_tasks
from mps_agent.sources.kai import closing, names
from mps_agent.sources.kai.sharing import groups_of
from mps_agent.tools.cluster import disruption
from mps_agent.tools.cluster.groups import find_group
from mps_agent.tools.cluster.view import Cluster, ClusterView

POLL_INTERVAL = 1.0
MAX_ROUNDS = 3  # of evictions, where new pods keep joining the GPU
CLOSE_FOR = 300.0  # after that the GPUs open by themselves, if this command has been killed
CLOSED_WITHIN = 15.0
MADE_WITHIN = 30.0  # a workload that has made no new pod by then has ended, or been scaled down


class Renewal(Struct, frozen=True):
    """A renewal replaces one agent's pod: a reservation, or a DaemonSet's pod."""

    name: str  # NODE/GROUP for a reservation, and otherwise the node
    why: str
    pod: str  # the agent's, as NAMESPACE/NAME
    groups: Sequence[GroupStatus]
    obstacle: str | None = None  # why it is left as it is

    @property
    def is_reservation(self) -> bool:
        return bool(self.groups[0].reservation)

    def __str__(self) -> str:
        tenants = [f"{t.namespace}/{t.name}" for group in self.groups for t in group.tenants]
        if self.obstacle:
            action = f"leave it, since {self.obstacle}"
        elif self.is_reservation:
            action = f"evict {listing(tenants, 60)}" if tenants else "wait for KAI to delete it"
        else:
            action = f"replace {self.pod}"
        return f"{self.name} ({self.why}): {action}"


def plan(groups: Sequence[GroupStatus], pool: Collection[str]) -> Iterator[Renewal]:
    """Yield what is to be renewed. Outside the `pool` of nodes, reservations never get MPS."""
    by_agent = defaultdict(list)
    for group in groups:
        if group.reservation:
            has_no_mps = group.reason_code == Code.RESERVATION_WITHOUT_MPS
            if group.outdated or (has_no_mps and (not pool or group.node in pool)):
                why = f"old {group.outdated}" if group.outdated else "no MPS"
                yield Renewal(group.full_name, why, group.reservation, [group])
        elif group.outdated and group.agent_pod:
            by_agent[group.agent_pod].append(group)
    for pod, own in by_agent.items():
        yield Renewal(own[0].node or "", f"old {own[0].outdated}", pod, own, _in_use(own))


def _in_use(groups: Sequence[GroupStatus]) -> str | None:
    """Say why replacing a node's agent could end a client."""
    if not all(group.live and group.tenants_known for group in groups):
        return "its tenants are unknown"
    if tenants := sum(len(group.tenants) for group in groups):
        return f"it has {count(tenants, 'tenant')}. Drain the node first"
    if clients := sum(len(group.clients) for group in groups):
        return f"it has {count(clients, 'client')}"
    return None


class Renewer:
    """The renewer shows its plan, and carries it out if told to. Use it within one event loop."""

    def __init__(
        self, settings: ClusterSettings, timeout: float, say: Callable[[str], None]
    ) -> None:
        self._cluster = Cluster(settings)
        self._api = self._cluster.api
        self._label = settings.group_label
        self._timeout = timeout
        self._say = say

    async def run(self, name: str | None, for_real: bool) -> bool:
        """Renew a group, a node, or with None everything. Return whether all of it was done."""
        view = await self._cluster.look()
        renewals = _chosen(view, name)
        for line in (*view.problems, *renewals):
            self._say(str(line))
        if not renewals:
            self._say("Nothing is outdated or without MPS.")
            return not view.problems
        if any(each.is_reservation for each in renewals) and not view.install.has_ready_webhook:
            raise AgentError(
                "no webhook is ready, so a new reservation would have no MPS",
                "See `kubectl mps doctor`.",
            )
        of_kai = [each for each in renewals if each.is_reservation]
        try:
            await self._warn(of_kai)
            if not for_real:
                self._say("Nothing was changed. To do this, add --yes.")
                return True
            done = 0
            async with self._closed(of_kai):
                for number, each in enumerate((each for each in renewals if not each.obstacle), 1):
                    self._say(f"[{number}] renewing {each.name}")
                    done += await self._renew(each)
        except ApiError as error:
            cure = "Ask for the chart's renewer role." if error.status == 403 else ""
            raise AgentError(f"stopped, since {error}", cure) from error
        self._say(f"Renewed {done} of {len(renewals)}.")
        return done == len(renewals)

    async def _warn(self, renewals: Sequence[Renewal]) -> None:
        everyone: dict[str, Pod] = {}  # a pod with several GPUs counts once
        for renewal in renewals:
            pods = await self._holders(renewal)
            everyone |= {pod.metadata.uid: pod for pod in pods}
            if alone := [pod for pod in pods if not pod.metadata.owner_references]:
                self._say(f"{renewal.name}: no controller will make {listing(alone, 60)} again")
            if why := await disruption.budget_in_the_way(self._api, pods):
                self._say(f"{renewal.name} would have to wait: {why}")
        for job in await disruption.jobs_that_would_fail(self._api, everyone.values()):
            self._say(f"Job {job} would fail, since it has no retry left for an eviction")

    @contextlib.asynccontextmanager
    async def _closed(self, renewals: Sequence[Renewal]) -> AsyncIterator[None]:
        """Keep these GPUs closed to the scheduler, through their node services."""
        wanted = {each.pod for each in renewals}
        pods = [pod for pod in await self._reservations() if str(pod) in wanted] if wanted else []
        in_use = {each.pod for each in renewals if each.groups[0].tenants}

        async def ask(deadline: str | None) -> None:
            for pod in pods:
                with ignoring(404, 409, 422):  # it has gone, or has been made again
                    await self._api.annotate(pod.metadata, {names.CLOSE_FOR_RENEWAL: deadline})

        async def still_open() -> str | None:
            found = (pod for pod in await self._reservations() if str(pod) in in_use)
            left = [pod for pod in found if names.FRACTION not in pod.metadata.annotations]
            return f"the GPUs of {listing(left)} are still open" if left else None

        def extend() -> Awaitable[None]:
            return ask(closing.deadline_in(CLOSE_FOR))

        tasks = all_tasks.branch()
        try:
            await extend()
            tasks.every("keeping the GPUs closed", CLOSE_FOR / 3, extend, CLOSE_FOR / 3)
            if in_use and (why := await self._wait(still_open, CLOSED_WITHIN)):
                self._say(f"A pod may be evicted twice, since {why}. Check their node services.")
            yield
        finally:
            tasks.cancel()
            with contextlib.suppress(ApiError):  # then the deadline opens them
                await ask(None)

    async def _reservations(self) -> list[Pod]:
        return (await self._cluster.agent_pods())[1]

    async def _renew(self, renewal: Renewal) -> bool:
        """Return False if the GPU was left untouched. Raise if it was left half done."""
        agent = await self._api.get_pod(*renewal.pod.split("/"))
        if agent and renewal.is_reservation:
            return await self._renew_reservation(renewal, agent)
        return not agent or await self._replace_agent(renewal, agent)

    async def _renew_reservation(self, renewal: Renewal, reservation: Pod) -> bool:
        async def blocker() -> str | None:
            return await disruption.eviction_obstacle(self._api, await self._holders(renewal))

        async def what_is_left() -> str | None:
            if await self._is_gone(reservation) or await self._holders(renewal):
                return None  # or another pod has joined
            return f"KAI has not deleted {reservation} yet"

        replacements = disruption.Replacements(self._api)
        for round in range(MAX_ROUNDS):
            if why := await self._wait(blocker):
                self._say(f"    left as it is, since {why}")
                return False
            pods = await self._holders(renewal)
            if pods:
                self._say(f"    evicting {'new pods too: ' if round else ''}{listing(pods, 60)}")
            await replacements.expect(pods)
            await asyncio.gather(*(self._evict(pod) for pod in pods))
            if why := await self._wait(what_is_left):
                raise AgentError(f"stopped at {renewal.name}: {why}", "Check KAI's binder.")
            if await self._is_gone(reservation):
                self._say("    its reservation is gone, and KAI places the new pods")
                await self._await_replacements(renewal, replacements)
                return True
        raise AgentError(
            f"stopped at {renewal.name}: KAI keeps placing new pods on it",
            "Cordon its node, and run `renew` again.",
        )

    async def _await_replacements(self, renewal: Renewal, awaited: disruption.Replacements) -> None:
        """Wait for the evicted pods' workloads, which may have their other pods on the next GPU."""
        began = clock()

        async def not_ready() -> str | None:
            workloads, is_coming = await awaited.missing()
            if is_coming or (workloads and clock() < began + MADE_WITHIN):
                return f"the new pods of {listing(workloads)} are not ready"
            return None

        if why := await self._wait(not_ready):
            cure = "See why with `kubectl mps doctor NAMESPACE/POD`, and run `renew` again."
            raise AgentError(f"stopped after {renewal.name}: {why}", cure)

    async def _replace_agent(self, renewal: Renewal, agent: Pod) -> bool:
        async def starting() -> str | None:
            view = await self._cluster.look(only_node=renewal.name)
            groups = [g for g in view.groups if g.node == renewal.name]
            new = [g for g in groups if g.agent_pod not in (None, renewal.pod) and g.live]
            was_ready = {g.name for g in renewal.groups if g.state is State.READY}
            if new and was_ready <= {g.name for g in new if g.state is State.READY}:
                return None
            return "the new agent is not ready yet"

        # Earlier renewals take time, in which a pod may have come.
        now = _chosen(await self._cluster.look(only_node=renewal.name), renewal.name)
        if why := next((each.obstacle for each in now if each.pod == renewal.pod), None):
            self._say(f"    left as it is, since {why}")
            return False
        await self._evict(agent)
        if why := await self._wait(starting):
            raise AgentError(f"stopped at {renewal.name}: {why}", "See `kubectl mps doctor`.")
        self._say("    the new agent is ready")
        return True

    async def _wait(
        self, obstacle: Callable[[], Awaitable[str | None]], at_most: float = math.inf
    ) -> str | None:
        """Wait until nothing is in the way, or return what still is at the timeout."""
        deadline = clock() + min(self._timeout, at_most)
        said = None
        while (why := await obstacle()) and clock() < deadline:
            if why != said:
                self._say(f"    waiting: {why}")
                said = why
            await asyncio.sleep(POLL_INTERVAL)
        return why

    async def _holders(self, renewal: Renewal) -> list[Pod]:
        """List the pods that keep a reservation, and are not on their way out."""
        group = renewal.groups[0]
        lists = await asyncio.gather(
            self._api.list_pods(fieldSelector=f"spec.nodeName={group.node}"),
            self._api.list_pods(labelSelector=f"{self._label}={group.name}", resourceVersion="0"),
        )
        # The second list adds the pods that KAI has labelled and not bound yet.
        pods = [*lists[0].items, *(pod for pod in lists[1].items if not pod.spec.node_name)]
        return [
            pod
            for pod in pods
            if group.name in groups_of(pod.metadata.labels, self._label)
            and not (pod.finished or pod.deleted or str(pod) == renewal.pod)
        ]

    async def _evict(self, pod: Pod) -> None:
        with ignoring(404, 409):  # it has gone by itself
            await self._api.evict(pod.metadata)

    async def _is_gone(self, pod: Pod) -> bool:
        now = await self._api.get_pod(pod.metadata.namespace, pod.metadata.name)
        return now is None or now.metadata.uid != pod.metadata.uid


def _chosen(view: ClusterView, name: str | None) -> list[Renewal]:
    renewals = list(plan(view.groups, view.install.node_services().keys()))
    if name is None:
        return renewals
    if name in view.nodes:
        return [each for each in renewals if each.groups[0].node == name]
    group = find_group(view.groups, name)
    return [each for each in renewals if group in each.groups]
