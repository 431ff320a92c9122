"""The warden keeps KAI from a node's GPUs that cannot serve, and clears its dead groups.

After a reboot, the kubelet admits pods before NVIDIA's device plugin is back, so every reservation
fails. KAI leaves it in place and goes on packing pods into its group. The warden goes by the node's
pods alone, so it has nothing to remember over a crash or a reboot.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime

from msgspec import Struct
from msgspec.structs import replace

from mps_agent.k8s.api import Api, ApiError, ignoring, pause_after, pod_path
from mps_agent.k8s.pod import Pod
from mps_agent.k8s.pod_events import PodEvents
from mps_agent.k8s.watch import PodWatch
from mps_agent.linux.clock import clock
from mps_agent.model.codes import Code, ViolationKind
from mps_agent.model.enforcement import actions
from mps_agent.model.events import event_reason
from mps_agent.model.settings import NodeSettings
from mps_agent.service.logs import FailureLog, group_log, log
from mps_agent.sources.kai import closing, names
from mps_agent.sources.kai.sharing import groups_of, lost_reservation

LOOK_INTERVAL = 2.0
RETRY_AFTER = 5.0


class KaiGroup(Struct, frozen=True):
    name: str
    reservation: Pod | None
    pods: list[Pod]  # those that are neither finished nor ending

    @property
    def mps_pods(self) -> list[Pod]:
        """Those that the webhook has stamped, which unlike a label their owners cannot write."""
        return [p for p in self.pods if p.metadata.annotations.get(names.GROUP_STAMP) == self.name]

    @property
    def stranded(self) -> list[tuple[Pod, str]]:
        """The MPS pods that can never run again, each with what became of its reservation."""
        found = ((pod, lost_reservation(pod, self.reservation)) for pod in self.mps_pods)
        return [(pod, fate) for pod, fate in found if fate]

    def is_in_the_way(self, now: datetime) -> bool:
        """Say whether a finished reservation keeps an MPS pod from running.

        Otherwise it stays, since without it KAI deletes the group's other pods, which still work.
        """
        if not (self.reservation and self.reservation.finished):
            return False
        has_refused = closing.is_requested(self.reservation, names.CLOSE_FOR_REFUSAL, now)
        return bool(self.mps_pods) or has_refused


def kai_groups(pods: Iterable[Pod], settings: NodeSettings) -> dict[str, KaiGroup]:
    reservations = {}
    holders = defaultdict(list)
    for pod in pods:
        for name in groups_of(pod.metadata.labels, settings.group_label):
            if pod.metadata.namespace == settings.kai_namespace:
                reservations[name] = pod
            elif not (pod.finished or pod.deleted):
                holders[name].append(pod)
    found = sorted({*reservations, *holders})
    return {name: KaiGroup(name, reservations.get(name), holders[name]) for name in found}


class Warden:
    def __init__(
        self, api: Api, watch: PodWatch, events: PodEvents, settings: NodeSettings
    ) -> None:
        self._api = api
        self._watch = watch
        self._events = events
        self._settings = settings
        self._may_evict = actions(settings.on_violation)[ViolationKind.NO_RESERVATION] == "evict"
        self._not_before: dict[str, float] = {}  # by group, for clearing it
        self.refusals: dict[str, str] = {}  # by the UID of a pod that could not be evicted

    async def run(self) -> None:
        failure_log = FailureLog(log, "tending KAI's groups")
        while True:
            pods = self._watch.pods
            self.refusals = {uid: why for uid, why in self.refusals.items() if uid in pods}
            self._not_before = {name: at for name, at in self._not_before.items() if clock() < at}
            failures = []
            for group in kai_groups(pods.values(), self._settings).values():
                try:
                    await self._close_or_open(group)
                    await self._clear(group)
                except ApiError as error:
                    failures.append(error)
            failure_log.about(failures)
            if failures:
                await asyncio.sleep(max(LOOK_INTERVAL, pause_after(failures[-1], 1)))
            else:
                await self._watch.changes.next(LOOK_INTERVAL)

    async def _close_or_open(self, group: KaiGroup) -> None:
        reservation = group.reservation
        if reservation is None or reservation.finished:  # KAI does not count a finished one
            return
        why = closing.reason_to_close(reservation, bool(group.pods), datetime.now(UTC))
        if annotations := closing.changes(reservation, why):
            with ignoring(404, 409):  # the watch is about to show what has changed
                await self._api.annotate(reservation.metadata, annotations, if_unchanged=True)
                message = f"closed to the scheduler, since {why}" if why else "open again"
                group_log(group.name).info("the GPU is %s", message)
                reason = event_reason(Code.CLOSED if why else Code.OPENED)
                self._events.post(reservation.metadata, reason, f"The GPU is {message}.", bool(why))

    async def _clear(self, group: KaiGroup) -> None:
        now = datetime.now(UTC)
        is_due = self._may_evict and group.name not in self._not_before
        if not (is_due and (group.stranded or group.is_in_the_way(now))):
            return
        self._not_before[group.name] = clock() + RETRY_AFTER
        group = replace(group, reservation=await self._read_reservation(group.name))
        # The reservation goes first, or the pods' replacements would join its group again. A
        # finished pod's eviction needs no right to delete, and no disruption budget holds it.
        if group.reservation and group.is_in_the_way(now):
            with ignoring(404, 409):
                await self._api.evict(group.reservation.metadata)
                group_log(group.name).warning("removed its finished reservation")
        for pod, fate in group.stranded:
            await self._evict(pod, group.name, fate)

    async def _read_reservation(self, group: str) -> Pod | None:
        """Ask the API server itself, since a watch can be behind, and is no evidence."""
        found = await self._api.list_pods(
            pod_path(self._settings.kai_namespace),
            labelSelector=f"{self._settings.group_label}={group}",
        )
        return next(iter(found.items), None)

    async def _evict(self, pod: Pod, group: str, fate: str) -> None:
        meta = pod.metadata
        try:
            with ignoring(404, 409):  # it has gone by itself
                await self._api.evict(meta)
            self.refusals.pop(meta.uid, None)
            code, outcome = Code.EVICTED, "was evicted"
        except ApiError as error:
            if self.refusals.get(meta.uid) == str(error):
                return
            self.refusals[meta.uid] = str(error)
            code, outcome = Code.EVICTION_REFUSED, f"cannot be evicted: {error}"
        message = f"{pod} can never run again, since its reservation {fate}. It {outcome}"
        group_log(group).warning("%s", message)
        self._events.post(meta, event_reason(code), message)
