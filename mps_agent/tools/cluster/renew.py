"""`renew` replaces agents that are outdated, and reservations that have no MPS, one at a time.

KAI keeps a reservation for as long as its GPU has a pod, and packs new pods onto that GPU. So it
goes only if all of its pods go together.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence

from msgspec import Struct, field

from mps_agent.k8s.api import ApiError, ignoring, namespaced, pod_path
from mps_agent.k8s.nodes import Requirement
from mps_agent.k8s.pod import Metadata, Pod
from mps_agent.linux.clock import clock
from mps_agent.model.errors import AgentError
from mps_agent.model.reasons import Code
from mps_agent.model.settings import ClusterSettings
from mps_agent.model.status import GroupStatus, State
from mps_agent.model.text import count, listing
from mps_agent.sources.kai.sharing import groups_of
from mps_agent.tools.cluster.groups import find_group
from mps_agent.tools.cluster.view import Cluster, View

POLL_INTERVAL = 1.0
MAX_ROUNDS = 3  # of evictions, where new pods keep joining the GPU
_OPERATORS = {"In": "{} in ({})", "NotIn": "{} notin ({})", "Exists": "{}", "DoesNotExist": "!{}"}


class _Selector(Struct, frozen=True, rename="camel"):
    match_labels: dict[str, str] = {}
    match_expressions: list[Requirement] = []

    def __str__(self) -> str:
        terms = [f"{key}={text}" for key, text in self.match_labels.items()]
        terms += [
            _OPERATORS[r.operator].format(r.key, ",".join(r.values)) for r in self.match_expressions
        ]
        return ",".join(terms)


class _BudgetSpec(Struct, frozen=True):
    selector: _Selector | None = None


class _BudgetStatus(Struct, frozen=True, rename="camel"):
    disruptions_allowed: int = 0


class _Budget(Struct, frozen=True):
    metadata: Metadata
    spec: _BudgetSpec = field(default_factory=_BudgetSpec)
    status: _BudgetStatus = field(default_factory=_BudgetStatus)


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
        if not for_real:
            for each in (each for each in renewals if each.is_reservation):
                await self._warn(each)
            self._say("Nothing was changed. To do this, add --yes.")
            return True
        done = 0
        for number, each in enumerate((each for each in renewals if not each.obstacle), 1):
            self._say(f"[{number}] renewing {each.name}")
            done += await self._renew(each)
        self._say(f"Renewed {done} of {len(renewals)}.")
        return done == len(renewals)

    async def _warn(self, renewal: Renewal) -> None:
        pods = await self._holders(renewal)
        if alone := [pod for pod in pods if not pod.metadata.owner_references]:
            self._say(f"{renewal.name}: no controller will make {listing(alone, 60)} again")
        if why := await self._budget_in_the_way(pods):
            self._say(f"{renewal.name} would have to wait: {why}")

    async def _renew(self, renewal: Renewal) -> bool:
        """Return False if the GPU was left untouched. Raise if it was left half done."""
        try:
            agent = await self._api.get_pod(*renewal.pod.split("/"))
            if agent and renewal.is_reservation:
                return await self._renew_reservation(renewal, agent)
            return not agent or await self._replace_agent(renewal, agent)
        except ApiError as error:
            cure = "Ask for the chart's renewer role." if error.status == 403 else ""
            raise AgentError(f"stopped at {renewal.name}: {error}", cure) from error

    async def _renew_reservation(self, renewal: Renewal, reservation: Pod) -> bool:
        async def blocker() -> str | None:
            pods = await self._holders(renewal)
            return await self._budget_in_the_way(pods) or await self._refusal(pods)

        async def what_is_left() -> str | None:
            if await self._is_gone(reservation) or await self._holders(renewal):
                return None  # or another pod has joined
            return f"KAI has not deleted {reservation} yet"

        for round in range(MAX_ROUNDS):
            if why := await self._wait(blocker):
                self._say(f"    left as it is, since {why}")
                return False
            pods = await self._holders(renewal)
            if pods:
                self._say(f"    evicting {'new pods too: ' if round else ''}{listing(pods, 60)}")
            await asyncio.gather(*(self._evict(pod) for pod in pods))
            if why := await self._wait(what_is_left):
                raise AgentError(f"stopped at {renewal.name}: {why}", "Check KAI's binder.")
            if await self._is_gone(reservation):
                self._say("    its reservation is gone, and KAI places the new pods")
                return True
        raise AgentError(
            f"stopped at {renewal.name}: KAI keeps placing new pods on it",
            "Cordon its node, and run `renew` again.",
        )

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

    async def _wait(self, obstacle: Callable[[], Awaitable[str | None]]) -> str | None:
        """Wait until nothing is in the way, or return what still is at the timeout."""
        deadline = clock() + self._timeout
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

    async def _budget_in_the_way(self, pods: Sequence[Pod]) -> str | None:
        """Name a budget that would not let all of these go. A dry run tries each one alone."""
        healthy = {pod.metadata.uid: pod for pod in pods if pod.is_ready}
        for namespace in sorted({pod.metadata.namespace for pod in healthy.values()}):
            path = namespaced("/apis/policy/v1", namespace, "poddisruptionbudgets")
            for budget in (await self._api.list_all(path, _Budget)).items:
                if (selector := budget.spec.selector) is None:
                    continue
                covered = await self._api.list_pods(
                    pod_path(namespace), labelSelector=str(selector)
                )
                needed = sum(pod.metadata.uid in healthy for pod in covered.items)
                if needed > (allowed := budget.status.disruptions_allowed):
                    return (
                        f"the disruption budget {namespace}/{budget.metadata.name} lets {allowed} "
                        f"go, and covers {count(needed, 'pod')} on this GPU"
                    )
        return None

    async def _refusal(self, pods: Sequence[Pod]) -> str | None:
        for pod in pods:
            try:
                await self._api.evict(pod.metadata, dry_run=True)
            except ApiError as error:
                if error.status == 403:
                    raise
                if error.status != 404:
                    return f"{pod} cannot be evicted: {error}"
        return None

    async def _evict(self, pod: Pod) -> None:
        with ignoring(404, 409):  # it has gone by itself
            await self._api.evict(pod.metadata)

    async def _is_gone(self, pod: Pod) -> bool:
        now = await self._api.get_pod(pod.metadata.namespace, pod.metadata.name)
        return now is None or now.metadata.uid != pod.metadata.uid


def _chosen(view: View, name: str | None) -> list[Renewal]:
    renewals = list(plan(view.groups, view.install.node_services().keys()))
    if name is None:
        return renewals
    if name in view.nodes:
        return [each for each in renewals if each.groups[0].node == name]
    group = find_group(view.groups, name)
    return [each for each in renewals if group in each.groups]
