"""This module holds a pod's total to its share, which MPS alone cannot do.

It evicts a pod only for a violation that lasts, and only on fresh data. From r615, it can also
have the driver cap each container.
"""

import asyncio
import math
from collections.abc import Iterable
from pathlib import Path

from mps_agent.k8s.api import Api, ApiError, pause_after
from mps_agent.k8s.pod import Metadata
from mps_agent.linux.cgroups import container_cgroups
from mps_agent.linux.clock import clock
from mps_agent.model.enforcement import EVICTABLE
from mps_agent.model.errors import AgentError
from mps_agent.model.events import EventCode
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


class ViolationTimer:
    """This timer finds the violations that have held without a break. It does no I/O."""

    def __init__(self, grace: float) -> None:
        self.grace = grace
        self._since: dict[tuple[str, str], float] = {}

    def due(self, violations: Iterable[Violation], sampled_at: float) -> list[Violation]:
        """Return those past the grace. Time counts between samples, so an old one adds none."""
        found = {(v.pod_uid, v.kind): v for v in violations if v.pod_uid and v.kind in EVICTABLE}
        self._since = {key: self._since.get(key, sampled_at) for key in found}
        return [
            found[key] for key, since in self._since.items() if sampled_at - since >= self.grace
        ]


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
            actions = self._group.remarks.actions
            self._group.remark(actions={uid: actions[uid] for uid in actions if uid in offenders})
            not_before = {uid: at for uid, at in not_before.items() if now < at}
            spared = {t.uid for t in self._group.desired.tenants if t.leaving} | not_before.keys()
            # One at a time: the data must be fresh for each.
            if violation := next((each for each in due if each.pod_uid not in spared), None):
                not_before[violation.pod_uid] = now + await self._evict(violation, api)

    def _offences(self) -> list[Violation]:
        """Return the present violations of those kinds that get a pod evicted."""
        kinds = self._settings.evicted_kinds
        return [
            each for each in self._group.status.violations if each.kind in kinds and not each.spared
        ]

    async def _evict(self, violation: Violation, api: Api) -> float:
        """Try to evict the pod, and return the seconds to wait before trying again."""
        pause = RETRY_AFTER
        pod = Metadata(violation.pod or "", violation.namespace or "", violation.pod_uid or "")
        try:
            await api.evict(pod)
        except ApiError as error:
            code = EventCode.EVICTION_REFUSED
            action = f"not evicted: {error}"
            pause = max(pause, pause_after(error, 1))
        else:
            code = EventCode.EVICTED
            action = "evicted"
        if (actions := self._group.remarks.actions).get(pod.uid) != action:
            message = f"{violation} The pod was {action}"
            pods = [f"{pod.namespace}/{pod.name}"]
            self._group.events.record(code, message, violation.pids, pods)
            self._group.remark(actions={**actions, pod.uid: action})
        return pause


CAP_DEADLINE = 5.0
CAP_RETRY_AFTER = 2.0


class DriverTotals:
    """This task caps each container of a group's MPS tenants at its share."""

    def __init__(self, group: Group, gpus: Gpus, cgroup_root: Path) -> None:
        self._group = group
        self._gpus = gpus
        self._root = cgroup_root
        self._calls = SingleFlight()
        self._capped: set[str] = set()  # container ids; the limit goes with the cgroup

    async def run(self) -> None:
        group = self._group
        log = group_log(self._group.desired.name)
        failure_log = FailureLog(log, "setting a driver limit")
        while True:
            tenants = group.desired.tenants
            failures = []
            self._capped &= {each for tenant in tenants for each in _containers(tenant)}
            for tenant in tenants:
                try:
                    if wanted := _containers(tenant) - self._capped:
                        await self._calls.run(CAP_DEADLINE, self._cap, tenant, wanted)
                        self._capped |= wanted
                except Unsupported as error:
                    log.warning("no driver-enforced totals, which need driver 615: %s", error)
                    return
                except (AgentError, OSError) as error:
                    failures.append(str(error) or "NVML does not answer")
            failure_log.about(failures)
            capped = (t for t in tenants if _containers(t) and _containers(t) <= self._capped)
            group.remark(driver_limits={(t.uid, t.container): t.share.memory_mib for t in capped})
            await (asyncio.sleep(CAP_RETRY_AFTER) if failures else self._until_other_than(tenants))

    async def _until_other_than(self, tenants: object) -> None:
        await self._group.until(lambda: self._group.desired.tenants is not tenants)

    def _cap(self, tenant: Tenant, wanted: set[str]) -> None:
        uuid = self._group.desired.gpu.uuid
        mib = tenant.share.memory_mib or 0
        cgroups = container_cgroups(self._root, tenant.uid)
        if not wanted <= cgroups.keys():
            raise AgentError(f"{self._root} has no cgroup for a container of {tenant}")
        for container in wanted:
            if (found := self._gpus.cap_cgroup(uuid, str(cgroups[container]), mib)) != mib:
                raise AgentError(f"the limit of {tenant} reads back {found} MiB, not {mib}")


def _containers(tenant: Tenant) -> set[str]:
    """Return the ids of the running containers that the tenant's share is for."""
    if not (tenant.mps and tenant.share.memory_mib):
        return set()
    return {id for id, name in tenant.containers.items() if tenant.container in (None, name)}
