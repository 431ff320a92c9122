"""Holds a pod's total to its share, which MPS alone cannot do.

It evicts a pod only for a violation that lasts, and only on fresh data. From r615, it can also
have the driver cap each pod.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

from mps_agent.k8s.api import Api, ApiError, pause_after
from mps_agent.k8s.pod import Metadata
from mps_agent.linux.cgroups import pod_cgroup
from mps_agent.linux.clock import clock
from mps_agent.model.codes import Code
from mps_agent.model.enforcement import actions, evicts
from mps_agent.model.errors import AgentError
from mps_agent.model.settings import TenantSettings
from mps_agent.model.status import Violation
from mps_agent.nvml.api import Gpus, Unsupported
from mps_agent.service.deadlines import SingleFlight
from mps_agent.service.logs import FailureLog, group_log
from mps_agent.supervisor.desired import Tenant
from mps_agent.supervisor.group import Group
from mps_agent.tenancy.source import TenantSource

FRESH_FOR = 5.0
RETRY_AFTER = 10.0
_EVICTED = "evicted"


class ViolationTimer:
    """Finds the violations that have held without a break. It does no I/O."""

    def __init__(self, grace: float) -> None:
        self.grace = grace
        self._since: dict[tuple[str, str], float] = {}

    def due(self, violations: Iterable[Violation], sampled_at: float) -> list[Violation]:
        """Return those past the grace. Time counts between samples, so an old one adds none."""
        found = {(v.pod_uid, v.kind): v for v in violations if v.pod_uid}
        self._since = {key: self._since.get(key, sampled_at) for key in found}
        return [
            found[key] for key, since in self._since.items() if sampled_at - since >= self.grace
        ]


def next_to_evict(
    due: Iterable[Violation],
    present: Iterable[Violation],
    leaving: Collection[str | None],
    refused: Collection[str | None],
) -> Violation | None:
    """Choose among the violations that are past the grace. The last two have pods' UIDs.

    What a leaving pod gives back may be all that was missing, so no other is evicted meanwhile.
    """
    is_freeing = any(each.harm_rank is not None and each.pod_uid in leaving for each in present)
    candidates = (
        each
        for each in due
        if each.pod_uid not in leaving and each.pod_uid not in refused
        if each.harm_rank is None or not is_freeing
    )
    return min(candidates, key=lambda each: each.harm_rank or 0, default=None)


class Evictor:
    def __init__(self, group: Group, source: TenantSource, settings: TenantSettings) -> None:
        self._group = group
        self._source = source
        self._settings = settings

    async def run(self, api: Api) -> None:
        timer = ViolationTimer(self._settings.violation_grace)
        not_before: dict[str | None, float] = {}  # by pod UID
        while True:
            await asyncio.sleep(0.5)
            if not (self._offences() or self._group.remarks.actions):
                timer.due((), 0)
                await self._group.until(self._offences)
            timer.grace = self._settings.violation_grace  # a reservation's settings can change
            now = clock()
            status = self._group.status
            sampled_at = status.sampled_monotonic or -math.inf
            fresh = now - sampled_at < FRESH_FOR and self._source.fresh and self._offences()
            due = timer.due(self._offences() if fresh else (), sampled_at)
            offenders = {violation.pod_uid for violation in status.violations}
            taken = self._group.remarks.actions
            self._group.remark(actions={uid: taken[uid] for uid in taken if uid in offenders})
            not_before = {uid: at for uid, at in not_before.items() if now < at}
            leaving = {tenant.uid for tenant in self._group.desired.tenants if tenant.leaving}
            leaving |= {uid for uid, action in taken.items() if action == _EVICTED}
            # One at a time: the data must be fresh for each.
            if violation := next_to_evict(due, status.violations, leaving, not_before):
                not_before[violation.pod_uid] = now + await self._evict(violation, api)

    def _offences(self) -> list[Violation]:
        """Return the present violations that get a pod evicted."""
        found = self._group.status.violations
        by_kind = actions(self._settings.on_violation) if found else {}
        return [each for each in found if evicts(by_kind, each)]

    async def _evict(self, violation: Violation, api: Api) -> float:
        """Try to evict the pod, and return the seconds to wait before trying again."""
        pause = RETRY_AFTER
        pod = Metadata(violation.pod or "", violation.namespace or "", violation.pod_uid or "")
        try:
            await api.evict(pod)
        except ApiError as error:
            code = Code.EVICTION_REFUSED
            action = f"not evicted: {error}"
            pause = max(pause, pause_after(error, 1))
        else:
            code = Code.EVICTED
            action = _EVICTED
        if (taken := self._group.remarks.actions).get(pod.uid) != action:
            message = f"{violation} The pod was {action}"
            pods = [f"{pod.namespace}/{pod.name}"]
            self._group.events.record(code, message, violation.pids, pods)
            self._group.remark(actions={**taken, pod.uid: action})
        return pause


CAP_DEADLINE = 5.0
CAP_RETRY_AFTER = 2.0


class DriverTotals:
    """Caps each of a group's MPS pods at its share.

    The cap is on the pod's cgroup. Under one on a container's own, CUDA would give the cap as the
    GPU's total, and GPU_SHARE_FRACTION would apply twice.
    """

    def __init__(self, group: Group, gpus: Gpus) -> None:
        self._group = group
        self._gpus = gpus
        self._calls = SingleFlight()
        self._capped: dict[str, int] = {}  # by the pod's UID; the limit goes with the cgroup

    async def run(self) -> None:
        group = self._group
        log = group_log(self._group.desired.name)
        failure_log = FailureLog(log, "setting a driver limit")
        while True:
            tenants = group.desired.tenants
            failures = []
            wanted = _totals(tenants)
            self._capped = {uid: mib for uid, mib in self._capped.items() if uid in wanted}
            for uid, mib in wanted.items() - self._capped.items():
                try:
                    await self._calls.run(CAP_DEADLINE, self._cap, uid, mib)
                    self._capped[uid] = mib
                except Unsupported as error:
                    log.warning("no driver-enforced totals, which need driver 615: %s", error)
                    return
                except (AgentError, OSError) as error:
                    failures.append(str(error) or "NVML does not answer")
            failure_log.about(failures)
            group.remark(driver_limits=dict(self._capped))
            await (asyncio.sleep(CAP_RETRY_AFTER) if failures else self._until_other_than(tenants))

    async def _until_other_than(self, tenants: object) -> None:
        await self._group.until(lambda: self._group.desired.tenants is not tenants)

    def _cap(self, pod_uid: str, mib: int) -> None:
        cgroup = pod_cgroup(Path("/sys/fs/cgroup"), pod_uid)
        if (found := self._gpus.cap_cgroup(self._group.desired.gpu.uuid, str(cgroup), mib)) != mib:
            raise AgentError(f"the limit of {cgroup} reads back {found} MiB, not {mib}")


def _totals(tenants: Iterable[Tenant]) -> dict[str, int]:
    """Add up, by its UID, the shares that each running MPS pod has of this GPU."""
    totals: Counter[str] = Counter()
    for tenant in tenants:
        if tenant.mps and tenant.containers and tenant.share.memory_mib:
            totals[tenant.uid] += tenant.share.memory_mib
    return totals
