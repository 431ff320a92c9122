"""Tells what evicting some pods costs their workloads, and when that is made good."""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec import Struct, field

from mps_agent.k8s.api import Api, ApiError, namespaced, pod_path
from mps_agent.k8s.nodes import Requirement
from mps_agent.k8s.pod import Condition, Metadata, Pod
from mps_agent.model.text import count

_OPERATORS = {"In": "{} in ({})", "NotIn": "{} notin ({})", "Exists": "{}", "DoesNotExist": "!{}"}


class _LabelSelector(Struct, frozen=True, rename="camel"):
    match_labels: dict[str, str] = {}
    match_expressions: list[Requirement] = []

    def __str__(self) -> str:
        terms = [f"{key}={text}" for key, text in self.match_labels.items()]
        terms += [
            _OPERATORS[r.operator].format(r.key, ",".join(r.values)) for r in self.match_expressions
        ]
        return ",".join(terms)


class _BudgetSpec(Struct, frozen=True):
    selector: _LabelSelector | None = None


class _BudgetStatus(Struct, frozen=True, rename="camel"):
    disruptions_allowed: int = 0


class _Budget(Struct, frozen=True):
    metadata: Metadata
    spec: _BudgetSpec = field(default_factory=_BudgetSpec)
    status: _BudgetStatus = field(default_factory=_BudgetStatus)


async def eviction_obstacle(api: Api, pods: Sequence[Pod]) -> str | None:
    """Say why these pods could not all be evicted together."""
    if why := await budget_in_the_way(api, pods):
        return why
    for pod in pods:
        try:
            await api.evict(pod.metadata, dry_run=True)
        except ApiError as error:
            if error.status == 403:
                raise
            if error.status != 404:
                return f"{pod} cannot be evicted: {error}"
    return None


async def budget_in_the_way(api: Api, pods: Sequence[Pod]) -> str | None:
    """Name a budget that would not let all of these go. A dry run tries each one alone."""
    healthy = {pod.metadata.uid: pod for pod in pods if pod.is_ready}
    for namespace in sorted({pod.metadata.namespace for pod in healthy.values()}):
        path = namespaced("/apis/policy/v1", namespace, "poddisruptionbudgets")
        for budget in (await api.list_all(path, _Budget)).items:
            if (selector := budget.spec.selector) is None:
                continue
            covered = await api.list_pods(pod_path(namespace), labelSelector=str(selector))
            needed = sum(pod.metadata.uid in healthy for pod in covered.items)
            if needed > (allowed := budget.status.disruptions_allowed):
                return (
                    f"the disruption budget {namespace}/{budget.metadata.name} lets {allowed} "
                    f"go, and covers {count(needed, 'pod')} on this GPU"
                )
    return None


class _FailureRule(Struct, frozen=True, rename="camel"):
    action: str = ""
    on_pod_conditions: tuple[Condition, ...] = ()


class _FailurePolicy(Struct, frozen=True):
    rules: tuple[_FailureRule, ...] = ()


class _JobSpec(Struct, frozen=True, rename="camel"):
    backoff_limit: int = 6
    backoff_limit_per_index: int | None = None
    pod_failure_policy: _FailurePolicy = _FailurePolicy()


class _JobStatus(Struct, frozen=True):
    failed: int = 0


class _Job(Struct, frozen=True):
    spec: _JobSpec = _JobSpec()
    status: _JobStatus = _JobStatus()

    def fails_by(self, evictions: int) -> bool:
        """Say whether this many evictions fail it. Each counts as a failed pod, unless ignored."""
        for rule in self.spec.pod_failure_policy.rules:
            is_for_evictions = any(c.type == "DisruptionTarget" for c in rule.on_pod_conditions)
            if is_for_evictions and rule.action != "Count":
                return rule.action != "Ignore"
        has_no_retry = self.spec.backoff_limit_per_index == 0
        return has_no_retry or self.status.failed + evictions > self.spec.backoff_limit


async def jobs_that_would_fail(api: Api, pods: Iterable[Pod]) -> list[str]:
    evictions = Counter(
        (pod.metadata.namespace, owner.name)
        for pod in pods
        for owner in pod.metadata.owner_references
        if owner.kind == "Job"
    )
    doomed = []
    for (namespace, name), number in sorted(evictions.items()):
        job = await api.get(namespaced("/apis/batch/v1", namespace, "jobs", name), _Job)
        if job and job.fails_by(number):
            doomed.append(f"{namespace}/{name}")
    return doomed


class Replacements:
    """Follows the workloads of evicted pods, until each has as many ready ones again."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._evicted: list[Pod] = []
        self._earlier: set[str] = set()  # the UIDs of pods that cannot be replacements

    async def expect(self, pods: Iterable[Pod]) -> None:
        """Note pods that are about to be evicted. One that is not ready may never have been."""
        self._evicted += (pod for pod in pods if pod.is_ready and pod.metadata.owner_references)
        self._earlier = self._earlier or {pod.metadata.uid for pod in await self._neighbours()}

    async def missing(self) -> tuple[list[str], bool]:
        """Name the workloads that lack a ready pod, and say whether such a pod is on its way."""
        lacking = Counter(map(_workload, self._evicted))
        coming = set()
        for pod in await self._neighbours():
            if pod.metadata.uid in self._earlier:
                continue
            if pod.is_ready or pod.status.phase == "Succeeded":
                lacking[_workload(pod)] -= 1
            elif not (pod.finished or pod.deleted):
                coming.add(_workload(pod))
        return sorted(+lacking), not coming.isdisjoint(+lacking)

    async def _neighbours(self) -> list[Pod]:
        namespaces = {pod.metadata.namespace for pod in self._evicted}
        lists = [await self._api.list_pods(pod_path(namespace)) for namespace in namespaces]
        return [pod for each in lists for pod in each.items]


def _workload(pod: Pod) -> str:
    return f"{pod.metadata.namespace}/{pod.workload}"
