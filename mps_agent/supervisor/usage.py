"""Keeps a group's account current, and recomputes it only when an input has changed."""

import time
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from mps_agent.linux import procfs
from mps_agent.linux.logs import Log
from mps_agent.model.gpu import Gpu
from mps_agent.model.status import TenantStatus, Violation
from mps_agent.mps.daemon import Daemon
from mps_agent.nvml.device import Meter, Sample
from mps_agent.supervisor.accounting import Account, account, tenant_status
from mps_agent.supervisor.desired import Tenant
from mps_agent.supervisor.violations import LimitsAtConnect, violations


class UsageTracker:
    def __init__(self, gpu: Gpu, meter: Meter, daemon: Daemon, log: Log) -> None:
        self._gpu, self._meter, self._daemon, self._log = gpu, meter, daemon, log
        self.arrivals = LimitsAtConnect()
        self.account = Account()
        self._violations: list[Violation] = []
        self._inputs: object = None
        # Set by whoever knows the tenants.
        self.tenants: Sequence[Tenant] = ()
        self.tenants_known: bool | None = None
        self.driver_limits: dict[object, int] = {}  # by `Tenant.key`
        self.actions: dict[str, str] = {}  # by pod UID

    @property
    def last(self) -> Sample:
        return self._meter.last

    def clients(self) -> set[int]:
        """Everyone who may be a client, by any account: a doubt must not cut anyone off."""
        listed = {pid for pid in self._daemon.clients if pid == 0 or procfs.exists(pid)}
        return listed | self._meter.clients() | self._daemon.family.stranded

    async def sample(self) -> Sample:
        sample = await self._meter.sample(self._daemon.clients)
        self.arrivals.note_sample(sample, sorted(self.clients()), time.monotonic())
        return sample

    def forget(self) -> None:
        """Nothing is sampled while the group is stopped."""
        self._meter.forget()

    def update(self) -> None:
        sample, clients, servers = self.last, self.clients(), self._our_servers()
        inputs = sample, clients, servers, self.tenants
        if inputs == self._inputs:
            return
        self._inputs = inputs
        self.account = account(sample, clients, servers, self.tenants)
        before = {_key(each) for each in self._violations}
        on_host = self.tenants_known is None
        self._violations = list(violations(self.account, sample, self.arrivals, self._gpu, on_host))
        for each in self._violations:
            if _key(each) not in before:
                self._log.warning("%s: %s", each.kind, each.message)

    def violations(self) -> list[Violation]:
        return [replace(v, action=self.actions.get(v.pod_uid or "")) for v in self._violations]

    def tenant_statuses(self, faulted: Collection[int]) -> list[TenantStatus]:
        known, caps = self.account.known, self.driver_limits
        return [
            tenant_status(each, known, caps.get(each.tenant.key), faulted)
            for each in self.account.holdings
        ]

    def _our_servers(self) -> set[int]:
        """A server that is newer than the last probe is known by its session."""
        family, sample = self._daemon.family, self.last
        session = family.daemon.pid if family.daemon else -1
        # One that we have just ended may still be in the sample.
        gone = {pid for pid in sample.facts if not procfs.exists(pid)}
        ours = {pid for pid, facts in sample.facts.items() if facts.session == session}
        listed = self._daemon.reading.servers if self._daemon.reading else ()
        return ours | gone | {server.pid for server in listed} | set(family.orphans)


def _key(violation: Violation) -> object:
    return violation.kind, violation.pod_uid or tuple(violation.pids)
