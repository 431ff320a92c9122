"""Joins a group to its tenants: their shares set its ceiling, and its findings reach them."""

import asyncio
import time

from mps_agent.k8s.advice import notices
from mps_agent.k8s.api import Api
from mps_agent.k8s.ceiling import Ceiling
from mps_agent.k8s.events import Events
from mps_agent.k8s.eviction import Evictor
from mps_agent.k8s.pod import Metadata
from mps_agent.k8s.tenants import TenantSource
from mps_agent.k8s.totals import DriverTotals
from mps_agent.linux.cgroups import placement_of
from mps_agent.supervisor.desired import Rules
from mps_agent.supervisor.group import Group


class Tenancy:
    def __init__(
        self,
        group: Group,
        source: TenantSource,
        rules: Rules,
        events: Events | None,
        own: Metadata | None,
    ) -> None:
        self._group, self._source, self._rules = group, source, rules
        self._events, self._own = events, own
        self._ceiling = Ceiling()
        self._told: set[tuple[str | None, str]] = set()
        self._restarts = 0
        self._follow()  # before the group starts, so that it is never taken for a plain host's

    async def run(self, api: Api | None) -> None:
        group, rules, jobs = self._group, self._rules, [self._keep_up()]
        if api and self._events and rules.evict_after is not None:
            evictor = Evictor(group, self._source, api, self._events, rules.terminate_clients)
            jobs.append(evictor.run(rules.evict_after))
        if rules.cgroup_root:
            jobs.append(DriverTotals(group, rules.cgroup_root).run())
        await asyncio.gather(*jobs)

    async def _keep_up(self) -> None:
        while True:
            self._follow()
            if self._events:
                self._tell(self._events)
            await self._source.changes.next(timeout=1)

    def _follow(self) -> None:
        group, known = self._group, self._source.known
        tenants = self._source.tenants(group.loop.spec)
        shares = [*(t.share for t in tenants if t.mps), *self._source.expected(group.loop.spec)]
        now, hold_down = time.monotonic(), self._rules.hold_down
        self._ceiling = self._ceiling.after(shares if known else (), now, hold_down)
        group.set_tenants(tenants, known, self._ceiling.limits)

    def _tell(self, events: Events) -> None:
        """Once for each pod and reason."""
        group, status, tenants = self._group, self._group.status, self._group.ledger.tenants
        pods: dict[str | None, Metadata | None] = {None: self._own}
        pods |= {t.uid: Metadata(t.name, t.namespace, t.uid) for t in tenants if t.uid}
        self._told = {key for key in self._told if key[0] in pods}
        waiting = {at.pod_uid for at in map(placement_of, status.waiting_clients) if at}
        for notice in notices(tenants, group.loop.spec.gpu, status, waiting):
            key, pod = (notice.pod_uid, notice.reason), pods.get(notice.pod_uid)
            if pod and key not in self._told and events.post(pod, notice.reason, notice.message):
                self._told.add(key)

        if self._own and status.restarts > self._restarts:
            self._restarts = status.restarts
            causes = ", ".join(f"{n} {cause}" for cause, n in status.restart_causes.items())
            events.post(
                self._own, "MpsDaemonRestarted", f"The daemon was replaced. So far: {causes}."
            )
