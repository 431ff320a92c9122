"""How a reservation ends: how long it may go on serving, and whether its directory goes too.

SIGTERM alone does not tell a deleted pod from a restarted container, so the API server is asked.
"""

import asyncio
import contextlib
import time

from mps_agent.kube.api import Api, ApiError
from mps_agent.kube.pod import Pod
from mps_agent.supervisor.group import Supervisor
from mps_agent.system.waiting import Changes, within

REAPING_MARGIN = 2.0
API_WAIT = 0.3  # a pod deleted without grace is killed two seconds after SIGTERM
POLL_INTERVAL = 0.5


class Departure:
    def __init__(self, api: Api, pod: Pod, group: Supervisor, label: str) -> None:
        self._api, self._own, self._group, self._label = api, pod, group, label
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
            with contextlib.suppress(OSError):
                group.claim.remove()
        group.claim.release()

    async def _follow_pod(self) -> None:
        """A drain can turn into a deletion without grace, and no second signal need come."""
        own = self._own.metadata
        while self._pod:
            with contextlib.suppress(ApiError):
                pod = await self._api.get_pod(own.namespace, own.name)
                self._pod = pod if pod and pod.metadata.uid == own.uid else None
                self._succeeded = pod is not None and self._pod is None
                self._changes.announce()
            await asyncio.sleep(POLL_INTERVAL)

    async def _vacant(self) -> bool:
        """Whether nobody can have `pipe/` mounted. Never returns while the pod stays."""
        await self._changes.until(lambda: self._pod is None or self._pod.deleted)
        if self._succeeded:
            return False  # the successor's container may have mounted shm/ already
        own = self._own
        try:
            pods = await self._api.list_pods(
                labelSelector=f"{self._label}={self._group.name}",
                fieldSelector=f"spec.nodeName={own.spec.node_name}",
                resourceVersion="0",
            )
        except ApiError as error:
            # KAI's own permissions do not reach other namespaces. Without our chart's, there is
            # no webhook to add tenants and no node service to sweep up later.
            return error.status == 403
        return all(pod.finished or pod.metadata.uid == own.metadata.uid for pod in pods.items)
