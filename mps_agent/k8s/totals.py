"""Driver-enforced totals: from r615 the driver can cap a whole cgroup, however many processes."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from mps_agent.linux.cgroups import container_cgroups
from mps_agent.linux.logs import FailureLog
from mps_agent.linux.waiting import SingleFlight
from mps_agent.model.errors import AgentError
from mps_agent.model.gpu import Unsupported
from mps_agent.supervisor.desired import Tenant
from mps_agent.supervisor.group import Group

DEADLINE = 5.0


class DriverTotals:
    def __init__(self, group: Group, cgroup_root: Path) -> None:
        self._group, self._root = group, cgroup_root
        self._calls = SingleFlight()
        self._capped: set[str] = set()  # container ids; the limit goes with the cgroup

    async def run(self) -> None:
        group, failure_log = self._group, FailureLog(self._group.log, "setting a driver limit")
        while True:
            tenants = [t for t in group.ledger.tenants if t.mps and t.share.memory_mib]
            self._capped &= {each for tenant in tenants for each in _containers(tenant)}
            try:
                failure_log.about(failures := await self._cap_all(tenants))
                if failures:
                    await asyncio.sleep(2)
            except Unsupported as error:
                group.log.warning("no driver-enforced totals, which need driver 615: %s", error)
                return
            group.ledger.driver_limits = {
                tenant.key: tenant.share.memory_mib or 0
                for tenant in tenants
                if _containers(tenant) and _containers(tenant) <= self._capped
            }
            await group.changes.next()

    async def _cap_all(self, tenants: Sequence[Tenant]) -> list[object]:
        failures: list[object] = []
        for tenant in tenants:
            if wanted := _containers(tenant) - self._capped:
                try:
                    self._capped |= await self._calls.run(DEADLINE, self._cap, tenant, wanted)
                except Unsupported:
                    raise
                except (AgentError, OSError) as error:
                    failures.append(str(error) or "NVML does not answer")
        return failures

    def _cap(self, tenant: Tenant, wanted: set[str]) -> set[str]:
        gpus, uuid = self._group.driver.gpus, self._group.loop.spec.gpu.uuid
        mib = tenant.share.memory_mib or 0
        cgroups = container_cgroups(self._root, tenant.uid)
        if not wanted <= cgroups.keys():
            raise AgentError(f"{self._root} has no cgroup for a container of {tenant}")
        for container in wanted:
            if (found := gpus.cap_cgroup(uuid, str(cgroups[container]), mib)) != mib:
                raise AgentError(f"the limit of {tenant} reads back {found} MiB, not {mib}")
        return wanted


def _containers(tenant: Tenant) -> set[str]:
    return {id for id, name in tenant.containers.items() if tenant.container in (None, name)}
