"""This module keeps the pods of one node current, by list and watch."""

import asyncio
import contextlib
import functools
import random
import time
from collections.abc import Callable

from mps_agent.k8s.api import Api, ApiError, persist
from mps_agent.k8s.pod import Pod
from mps_agent.linux.logs import FailureLog, log
from mps_agent.linux.tasks import Tasks
from mps_agent.linux.waiting import Changes, in_thread

TRUST_FOR = 10.0  # after the connection is lost
FORBIDDEN_PAUSE = 20.0


class PodWatch:
    """This cache holds the node's pods that `keep` accepts, and knows how current it is."""

    def __init__(
        self, api: Api, node: str, resync: int, keep: Callable[[Pod], bool] = lambda pod: True
    ) -> None:
        self._api, self._resync, self._keep = api, resync, keep
        # Only a watch by node is indexed; any other costs the server work for every pod event.
        # And no label selector matches both of the ways in which KAI names a pod's group.
        self._query = {"fieldSelector": f"spec.nodeName={node}"}
        self.forbidden = False
        self.pods: dict[str, Pod] = {}
        self.changes = Changes()
        self._version = ""
        self._lost_at: float | None = float("-inf")

    @property
    def known(self) -> bool:
        return self._lost_at is None or time.monotonic() - self._lost_at < TRUST_FOR

    @property
    def connected(self) -> bool:
        return self._lost_at is None

    def start(self, tasks: Tasks) -> None:
        tasks.keep("watching the node's pods", self._run, self._lose_connection)

    def _lose_connection(self) -> None:
        if self._lost_at is None:
            self._lost_at = time.monotonic()

    async def _run(self) -> None:
        failure_log = FailureLog(log, "watching the node's pods")

        while True:
            await persist(functools.partial(self._list_patiently, failure_log), failure_log)
            try:
                while True:
                    await self._watch()
            except ApiError as error:
                self._lose_connection()
                self.forbidden = error.status == 403
                if error.status != 410:  # routine: the server has forgotten our version
                    failure_log.failed(error)
                await asyncio.sleep(random.uniform(0.2, 1))

    async def _list_patiently(self, failure_log: FailureLog) -> None:
        try:
            await self._list()
        except ApiError as error:
            if error.status == 403:  # without our chart this lasts, so ask seldom
                self.forbidden = True
                failure_log.failed(error)
                await asyncio.sleep(FORBIDDEN_PAUSE)
            raise

    async def _list(self) -> None:
        # From the server's cache, but never older than what we have seen.
        try:
            found = await self._api.list_pods(resourceVersion=self._version or "0", **self._query)
        except ApiError as error:
            if error.status in (410, 504):  # etcd was restored to before that version
                self._version = ""
            raise
        self.pods = {pod.metadata.uid: pod for pod in found.items if self._keep(pod)}
        self.forbidden = False
        self._version = found.metadata.resource_version
        self._lost_at = None
        self.changes.announce()

    async def _watch(self) -> None:
        loop = asyncio.get_running_loop()
        began = time.monotonic()
        seconds = random.randint(max(1, self._resync * 2 // 3), self._resync)

        def follow(version: str) -> None:
            for event in self._api.watch_pods(seconds, resourceVersion=version, **self._query):
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(self._apply, *event)

        await in_thread(follow, self._version)
        await asyncio.sleep(began + 1 - time.monotonic())  # a proxy may end each watch at once

    def _apply(self, kind: str, pod: Pod) -> None:
        self._version = pod.metadata.resource_version
        if kind in ("ADDED", "MODIFIED") and self._keep(pod):
            self.pods[pod.metadata.uid] = pod
        elif not self.pods.pop(pod.metadata.uid, None):
            return
        self.changes.announce()
