"""How a reservation ends: how long it may go on serving, and whether its directory goes too.

SIGTERM alone does not tell a deleted pod from a restarted container, so the API server is asked.
But a deleted pod's token stops working, and then only the watch that is already open can tell.
"""

import asyncio
import time
from collections.abc import Iterable

from mps_agent.k8s.api import Api, ApiError
from mps_agent.k8s.pod import Pod
from mps_agent.k8s.watch import PodWatch
from mps_agent.linux.waiting import Changes, within
from mps_agent.supervisor.group import Group

REAPING_MARGIN = 2.0
API_WAIT = 0.3  # a pod deleted without grace is killed two seconds after SIGTERM
POLL_INTERVAL = 0.5


class ReservationShutdown:
    def __init__(self, api: Api, watch: PodWatch, pod: Pod, group: Group, label: str) -> None:
        self._api, self._watch, self._own, self._group, self._label = api, watch, pod, group, label
        self._pod: Pod | None = pod  # None once it is gone
        self._succeeded = False
        self._changes = Changes()

    async def run(self) -> None:
        group, began = self._group, time.monotonic()
        follow = asyncio.create_task(self._follow_pod())
        vacant = asyncio.create_task(self._vacant())
        drain = asyncio.create_task(group.drain())
        while not await within(0.1, [drain]):
            grace = self._pod.grace_period if self._pod else 0
            if time.monotonic() >= began + grace - REAPING_MARGIN:
                break
        drain.cancel()
        if time.monotonic() - began > POLL_INTERVAL:  # tenants have left since we asked
            vacant.cancel()
            vacant = asyncio.create_task(self._vacant())
        had_clients = bool(group.clients())
        await asyncio.gather(group.stop(), within(API_WAIT, [vacant]))
        follow.cancel()

        if vacant.done() and vacant.result() and not had_clients and group.claim.held:
            group.log.info("the pod is gone and no tenant is left; removing the group")
            try:
                group.claim.remove()
            except OSError as error:
                group.log.warning("cannot remove the group: %s", error)
        else:
            group.log.info("keeping the group's directory, which may be in use")
        group.claim.release()

    async def _follow_pod(self) -> None:
        """A drain can turn into a deletion without grace, and no second signal need come."""
        own = self._own.metadata
        while self._pod:
            try:
                pod = await self._api.get_pod(own.namespace, own.name)
                self._succeeded = pod is not None and pod.metadata.uid != own.uid
                self._pod = None if self._succeeded else pod
            except ApiError as error:
                if error.status == 401:
                    self._pod = self._watch.pods.get(own.uid) if self._watch.connected else None
            self._changes.announce()
            await self._watch.changes.next(POLL_INTERVAL)

    async def _vacant(self) -> bool:
        """Whether nobody can have `pipe/` mounted. Never returns while the pod stays."""
        await self._changes.until(lambda: self._pod is None or self._pod.deleted)
        if self._succeeded:
            return False  # the successor's container may have mounted shm/ already
        try:
            found = await self._api.list_pods(
                labelSelector=f"{self._label}={self._group.name}",
                fieldSelector=f"spec.nodeName={self._own.spec.node_name}",
                resourceVersion="0",
            )
        except ApiError as error:
            if self._watch.connected:
                return self._only_us(self._watch.pods.values())
            # KAI's own permissions do not reach other namespaces. Without our chart's, there is
            # no webhook to add tenants and no node service to sweep up later.
            return error.status == 403 or self._watch.forbidden
        return self._only_us(found.items)

    def _only_us(self, pods: Iterable[Pod]) -> bool:
        return all(pod.finished or pod.metadata.uid == self._own.metadata.uid for pod in pods)
