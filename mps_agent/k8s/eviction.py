"""`--on-violation evict`: only for a violation that lasts, and only on fresh data."""

import asyncio
import time
from collections.abc import Iterable

from msgspec import Struct

from mps_agent.k8s.api import Api, ApiError, pod_path
from mps_agent.k8s.events import Events
from mps_agent.k8s.pod import Metadata
from mps_agent.k8s.tenants import TenantSource
from mps_agent.model.status import Violation, ViolationKind
from mps_agent.mps.control import ControlError
from mps_agent.supervisor.group import Group

EVICTABLE = (
    ViolationKind.OVER_SHARE,
    ViolationKind.OUTSIDE_MPS,
)  # the others are not the pod's doing
FRESH_FOR = 5.0
RETRY_AFTER = 10.0


class ViolationTimer:
    """Which violations have held without a break. Pure."""

    def __init__(self, grace: float) -> None:
        self._grace = grace
        self._since: dict[tuple[str, str], float] = {}

    def due(self, violations: Iterable[Violation], sampled_at: float) -> list[Violation]:
        """Time is counted between samples, so that one old sample never runs out the grace."""
        found = {(v.pod_uid, v.kind): v for v in violations if v.pod_uid and v.kind in EVICTABLE}
        self._since = {key: self._since.get(key, sampled_at) for key in found}
        return [
            found[key] for key, since in self._since.items() if sampled_at - since >= self._grace
        ]


class _Anything(Struct):
    pass


class Evictor:
    def __init__(
        self, group: Group, source: TenantSource, api: Api, events: Events, terminate_clients: bool
    ) -> None:
        self._group, self._source, self._api, self._events = group, source, api, events
        self._terminate_clients = terminate_clients

    async def run(self, grace: float) -> None:
        group, ledger = self._group, self._group.ledger
        timer, tried = ViolationTimer(grace), dict[str | None, float]()
        while True:
            await asyncio.sleep(0.5)
            now, sample = time.monotonic(), ledger.last
            fresh = sample.usage and now - sample.taken_at < FRESH_FOR and self._source.fresh
            due = timer.due(group.status.violations if fresh else (), sample.taken_at)
            offenders = {violation.pod_uid for violation in group.status.violations}
            ledger.actions = {uid: a for uid, a in ledger.actions.items() if uid in offenders}
            tried = {uid: at for uid, at in tried.items() if now - at < RETRY_AFTER}
            spared = {tenant.uid for tenant in ledger.tenants if tenant.leaving} | tried.keys()
            # One at a time: the data must be fresh for each.
            if violation := next((each for each in due if each.pod_uid not in spared), None):
                tried[violation.pod_uid] = now
                await self._evict(violation)

    async def _evict(self, violation: Violation) -> None:
        pod = Metadata(violation.pod or "", violation.namespace or "", violation.pod_uid or "")
        try:
            if self._terminate_clients:
                await self._ask(pod, dry_run=True)  # a pod that may stay must keep its GPU work
                await self._terminate(pod)
            await self._ask(pod, dry_run=False)
        except ApiError as error:
            reason, action = "MpsEvictionRefused", f"not evicted: {error}"
        else:
            reason, action = "MpsEvicted", "evicted"
        if self._group.ledger.actions.get(pod.uid) != action:
            self._group.ledger.actions[pod.uid] = action
            self._group.log.warning("%s/%s %s", pod.namespace, pod.name, action)
            self._events.post(pod, reason, f"{violation.message} The pod was {action}")
            self._group.publish()

    async def _ask(self, pod: Metadata, dry_run: bool) -> None:
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name, "namespace": pod.namespace},
            "deleteOptions": {"preconditions": {"uid": pod.uid}},  # never a namesake
        }
        path, query = f"{pod_path(pod.namespace, pod.name)}/eviction", {"dryRun": "All"}
        await self._api.call("POST", path, _Anything, query if dry_run else None, eviction)

    async def _terminate(self, pod: Metadata) -> None:
        """Killing a client with work in flight can hang the others, so its work ends first."""
        group, daemon = self._group, self._group.loop.daemon
        own = {
            c.pid for c in group.status.clients if (c.namespace, c.pod) == (pod.namespace, pod.name)
        }
        for server in daemon.reading.servers if daemon.reading else ():
            for pid in sorted(own.intersection(server.clients)):
                try:
                    reply = await daemon.ask(f"terminate_client {server.pid} {pid}")
                except ControlError as error:  # it can hang the daemon, so do not ask again
                    group.log.warning("terminate_client %d failed: %s", pid, error)
                    return
                group.log.info("terminate_client %d answered %s", pid, reply)
