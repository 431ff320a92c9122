"""How a source names the tenants of its groups."""

from collections.abc import Callable, Iterable
from typing import Protocol

from mps_agent.k8s.pod import Container, Pod
from mps_agent.model.client_options import ANNOTATIONS
from mps_agent.model.codes import ViolationKind
from mps_agent.model.errors import AgentError
from mps_agent.model.gpu import Gpu
from mps_agent.model.limits import Limits
from mps_agent.model.status import Violation
from mps_agent.service.deadlines import Changes
from mps_agent.supervisor.desired import Desired, Tenancy, Tenant

SET_SHARED_SHM = "Set the chart's tenants.sharedShm to auto"


class TenantSource(Protocol):
    """A source with tenants implements this, and announces on `changes` when they change."""

    @property
    def changes(self) -> Changes: ...

    @property
    def shared_shm_cure(self) -> str:
        """What a pod's owner can do to give it the server's /dev/shm."""

    @property
    def fresh(self) -> bool:
        """Whether the list is recent enough to evict by."""

    def tenancy(self, group: Desired) -> Tenancy:
        """Return the group's tenants, and the violations that their pods alone show."""


Findings = Iterable[Tenant | Violation]


def tenancy_of(findings: Findings, known: bool, expected: Iterable[Limits] = ()) -> Tenancy:
    found = list(findings)
    return Tenancy(
        known,
        tuple(each for each in found if isinstance(each, Tenant)),
        tuple(expected),
        violations=tuple(each for each in found if isinstance(each, Violation)),
    )


class TenantCache:
    """The cache works out a pod's tenants and violations once for each version of the pod.

    Every group asks for all of its tenants each second, and at each change of any pod.
    """

    def __init__(self, examine: Callable[[Pod, Desired], Findings]) -> None:
        self._examine = examine
        self._made: dict[Gpu, dict[str, tuple[Pod, Findings]]] = {}  # by GPU, and pod's UID

    def findings(self, pods: Iterable[Pod], group: Desired) -> list[Tenant | Violation]:
        """Examine those pods that have not finished, oldest first."""
        before, now = self._made.get(group.gpu, {}), {}
        for pod in sorted(pods, key=lambda pod: (pod.metadata.creation_timestamp, str(pod))):
            if not pod.finished:
                uid = pod.metadata.uid
                same = uid in before and before[uid][0] is pod
                now[uid] = before[uid] if same else (pod, list(self._examine(pod, group)))
        self._made[group.gpu] = now
        return [each for _, findings in now.values() for each in findings]

    def forget(self, pod_uid: str) -> None:
        for made in self._made.values():
            made.pop(pod_uid, None)


def as_tenant(pod: Pod, mps: bool, share: Limits, container: Container, whole_pod: bool) -> Tenant:
    meta = pod.metadata
    statuses = pod.status.container_statuses + pod.status.init_container_statuses
    return Tenant(
        meta.namespace,
        meta.name,
        meta.uid,
        mps,
        share,
        container=None if whole_pod else container.name,
        containers={s.id.rpartition("/")[2]: s.name for s in statuses if "running" in s.state},
        gpu_container=container.name,
        run_as_user=pod.uid_of(container),
        leaving=pod.deleted,
        workload=pod.workload,
        pending=bool(meta.uid) and pod.status.phase == "Pending",
    )


def kai_only_annotations(pod: Pod) -> tuple[str, ...]:
    """Name the pod's annotations that have no effect under the device plugin or DRA."""
    return tuple(name for name in ANNOTATIONS.values() if name in pod.metadata.annotations)


def pod_violation(kind: ViolationKind, pod: Pod, problem: AgentError) -> Violation:
    meta = pod.metadata
    message = f"{pod}: {problem.cause}"
    # A changed setting, or a GPU that NVML did not show, can make a pod that works seem unfit.
    waits = any("waiting" in each.state for each in pod.status.container_statuses)
    runs = pod.status.phase == "Running" and not waits
    where = meta.namespace, meta.name, meta.uid
    return Violation(kind.value, message, *where, cure=problem.cure, spared=runs)
