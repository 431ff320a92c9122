"""Decides how long an ending reservation serves on, and what it deletes.

SIGTERM alone does not tell a deleted pod from a restarted container, so the API server is asked.
But a deleted pod's token stops working, and then only the watch that is already open can tell.
"""

import asyncio
from collections.abc import Iterable

from mps_agent.k8s.api import Api, ApiError, persist
from mps_agent.k8s.pod import Pod
from mps_agent.k8s.watch import PodWatch
from mps_agent.linux.clock import clock
from mps_agent.rundir.lock import reason_to_keep_vacant
from mps_agent.service.deadlines import Changes
from mps_agent.service.logs import FailureLog, log
from mps_agent.service.tasks import all_tasks
from mps_agent.supervisor.group import Group

REAPING_MARGIN = 2.0
ANSWER_BY = 1.4  # a pod deleted without grace is killed two seconds after SIGTERM
LEAST_API_WAIT = 0.3
POLL_INTERVAL = 0.5


class ReservationShutdown:
    def __init__(self, api: Api, watch: PodWatch, pod: Pod, group: Group, label: str) -> None:
        self._api = api
        self._watch = watch
        self._own = pod
        self._group = group
        self._label = label
        self._pod: Pod | None = pod  # None once it is gone
        self._succeeded = False
        self._changes = Changes()

    async def run(self) -> None:
        began = clock()
        tasks = all_tasks.branch()
        tasks.keep("following the pod", self._follow_pod)

        def within_grace() -> bool:
            grace = self._pod.grace_period if self._pod else 0
            return clock() < began + grace - REAPING_MARGIN

        await self._group.close(within_grace, lambda: self._may_delete(began + ANSWER_BY))
        tasks.cancel()

    async def _may_delete(self, deadline: float) -> bool:
        try:
            vacant = await asyncio.wait_for(self._vacant(), max(LEAST_API_WAIT, deadline - clock()))
        except TimeoutError:
            vacant = False
        paths = self._group.desired.paths
        if why := reason_to_keep_vacant(paths) if vacant else "it may be in use":
            log.info("keeping the group's directory: %s", why)
        else:
            log.info("the pod is gone and no tenant is left; removing the group")
        return not why

    async def _follow_pod(self) -> None:
        """Watch the pod: a drain can become a deletion without grace, and without a signal."""
        failure_log = FailureLog(log, "following the pod")
        while self._pod:
            pod = await persist(self._pod_of_our_name, failure_log)
            self._succeeded = pod is not None and pod.metadata.uid != self._own.metadata.uid
            self._pod = None if self._succeeded else pod
            self._changes.announce()
            await self._watch.changes.next(POLL_INTERVAL)

    async def _pod_of_our_name(self) -> Pod | None:
        own = self._own.metadata
        try:
            return await self._api.get_pod(own.namespace, own.name)
        except ApiError as error:
            if error.status != 401:
                raise
            return self._watch.pods.get(own.uid) if self._watch.connected else None

    async def _vacant(self) -> bool:
        """Say whether nobody can have `pipe/` mounted. This never returns while the pod stays."""
        await self._changes.until(lambda: self._pod is None or self._pod.deleted)
        if self._succeeded:
            return False  # the successor's tenants may have mounted pipe/ already
        try:
            found = await self._api.list_pods(
                labelSelector=f"{self._label}={self._group.desired.name}",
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
