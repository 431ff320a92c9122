"""Joins a group to its tenants: their shares set its ceiling, and its findings reach them."""

import time
from collections.abc import Iterable

from mps_agent.kube.advice import advice
from mps_agent.kube.ceiling import Ceiling
from mps_agent.kube.events import Events
from mps_agent.kube.pod import Pod
from mps_agent.kube.sharing import asked_for_mps, share_of
from mps_agent.kube.watch import PodWatch
from mps_agent.limits import lowest
from mps_agent.supervisor.group import Supervisor
from mps_agent.supervisor.spec import Tenant
from mps_agent.system.cgroups import placement_of


class Tenancy:
    def __init__(
        self, group: Supervisor, watch: PodWatch, events: Events, own: Pod, hold_down: float
    ) -> None:
        self._group, self._watch, self._events, self._own = group, watch, events, own
        self._hold_down = hold_down
        self._configured = group.loop.spec.limits
        self._ceiling = Ceiling()
        self._told: set[tuple[str, str]] = set()
        self._restarts = 0

    async def run(self) -> None:
        while True:
            self._update()
            await self._watch.changes.next(timeout=1)

    def _update(self) -> None:
        group, known = self._group, self._watch.known
        total = group.loop.spec.gpu.memory_mib
        pods = sorted(
            # By name, which also leaves out a predecessor or successor of this reservation.
            (p for p in self._watch.pods.values() if not p.finished and str(p) != str(self._own)),
            key=lambda pod: (pod.metadata.creation_timestamp, str(pod)),
        )
        tenants = [
            Tenant(
                p.metadata.namespace,
                p.metadata.name,
                p.metadata.uid,
                asked_for_mps(p),
                share_of(p, total),
            )
            for p in pods
        ]
        shares = [tenant.share for tenant in tenants if tenant.mps and known]
        self._ceiling = self._ceiling.after(shares, time.monotonic(), self._hold_down)
        group.set_limits(lowest([self._ceiling.limits, self._configured]))
        group.set_tenants(tenants, known)

        waiting = {at.pod_uid for at in map(placement_of, group.status.waiting_clients) if at}
        self._tell(advice(list(filter(asked_for_mps, pods)), group.status, waiting))
        if group.status.restarts > self._restarts:
            self._restarts = group.status.restarts
            causes = ", ".join(f"{n} {cause}" for cause, n in group.status.restart_causes.items())
            message = f"The MPS daemon was replaced. So far: {causes}."
            self._events.post(self._own.metadata, "MpsDaemonRestarted", message)

    def _tell(self, findings: Iterable[tuple[Pod, str, str]]) -> None:
        """Once for each pod and reason."""
        self._told = {key for key in self._told if key[0] in self._watch.pods}
        for pod, reason, message in findings:
            if (pod.metadata.uid, reason) not in self._told:
                self._told.add((pod.metadata.uid, reason))
                self._events.post(pod.metadata, reason, message)
