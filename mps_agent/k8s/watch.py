"""Keeps objects of one kind current, by list and watch."""

import asyncio
import contextlib
import random
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from mps_agent.k8s.api import Api, ApiError, SilentWatch, in_api_thread, pause_after
from mps_agent.k8s.pod import Metadata, Pod
from mps_agent.linux.clock import clock
from mps_agent.service.deadlines import Changes
from mps_agent.service.logs import FailureLog, log
from mps_agent.service.tasks import Tasks

TRUST_FOR = 10.0  # after the connection is lost
FORBIDDEN_PAUSE = 20.0  # without our chart a 403 lasts, so ask seldom
HEALTHY_AFTER = 5.0  # a watch that ends sooner has not worked


def watch_seconds(resync: int) -> range:
    """Return the lengths that a watch may have. They vary, to spread a cluster's agents apart."""
    return range(max(1, resync * 2 // 3), resync + 1)


class _Object(Protocol):
    @property
    def metadata(self) -> Metadata: ...


T = TypeVar("T", bound=_Object)


class Watch(Generic[T]):
    """Holds the objects that `keep` accepts, and knows how current it is."""

    def __init__(
        self,
        api: Api,
        path: str,
        kind: type[T],
        what: str,
        query: dict[str, str],
        resync: int,
        keep: Callable[[T], bool] = lambda each: True,
    ) -> None:
        self._api = api
        self._path = path
        self._kind = kind
        self._what = what  # for the log
        self._query = query
        self._resync = resync
        self._keep = keep
        self.forbidden = False
        self.objects: dict[str, T] = {}  # by UID
        self.changes = Changes()
        self._version = ""
        self._lost_at: float | None = float("-inf")

    @property
    def known(self) -> bool:
        return self._lost_at is None or clock() - self._lost_at < TRUST_FOR

    @property
    def connected(self) -> bool:
        return self._lost_at is None

    def start(self, tasks: Tasks) -> None:
        tasks.keep(f"watching {self._what}", self._run, self._lose_connection)

    def _lose_connection(self) -> None:
        if self._lost_at is None:
            self._lost_at = clock()

    async def _run(self) -> None:
        failure_log = FailureLog(log, f"watching {self._what}")
        failures = 0
        must_list = True
        while True:
            began = clock()
            watching = False
            try:
                if must_list:
                    await self._list()
                    must_list = False
                watching = True
                await self._watch(failure_log)
                failures = 0
            except ApiError as error:
                worked = watching and self.connected and clock() - began > HEALTHY_AFTER
                failures = 1 if worked else failures + 1
                self._lose_connection()
                self.forbidden = error.status == 403
                # An overloaded server still knows our version, and a list is what costs it most.
                must_list |= error.status != 429
                # A healthy server sends no bookmark until its version has moved on, which in a
                # quiet cluster can take minutes. So the list decides if it has failed.
                if isinstance(error, SilentWatch):
                    log.info("%s; listing %s again", error, self._what)
                elif error.status != 410:  # routine: the server has forgotten our version
                    failure_log.failed(error)
                least = FORBIDDEN_PAUSE if self.forbidden else 0
                await asyncio.sleep(max(least, pause_after(error, failures)))

    async def _list(self) -> None:
        # From the server's cache, but never older than what we have seen.
        try:
            found = await self._api.list_all(
                self._path, self._kind, resourceVersion=self._version or "0", **self._query
            )
        except ApiError as error:
            if error.status in (410, 504):  # etcd was restored to before that version
                self._version = ""
            raise
        self.objects = {each.metadata.uid: each for each in found.items if self._keep(each)}
        self.forbidden = False
        self._version = found.metadata.resource_version
        self._connect()

    def _connect(self) -> None:
        self._lost_at = None
        self.changes.announce()

    async def _watch(self, failure_log: FailureLog) -> None:
        loop = asyncio.get_running_loop()
        began = clock()
        seconds = random.choice(watch_seconds(self._resync))
        too_short = min(seconds / 2, HEALTHY_AFTER)
        version = self._version

        def tell(callback: Callable[..., None], *args: object) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(callback, *args)

        def follow() -> None:
            for event in self._api.watch(
                self._path,
                self._kind,
                seconds,
                lambda: tell(self._connect),
                resourceVersion=version,
                **self._query,
            ):
                tell(self._apply, *event)

        def has_lasted() -> None:
            if self.connected:
                failure_log.worked()

        timer = loop.call_later(too_short, has_lasted)
        try:
            await in_api_thread(follow)
        finally:
            timer.cancel()
        if clock() - began < too_short:
            raise ApiError("the watch ended at once. Check any proxy before the API server.", 502)

    def _apply(self, kind: str, changed: T) -> None:
        self._version = changed.metadata.resource_version
        if kind in ("ADDED", "MODIFIED") and self._keep(changed):
            self.objects[changed.metadata.uid] = changed
        elif not self.objects.pop(changed.metadata.uid, None):
            return
        self.changes.announce()


class PodWatch(Watch[Pod]):
    def __init__(
        self, api: Api, node: str, resync: int, keep: Callable[[Pod], bool] = lambda pod: True
    ) -> None:
        # Only a watch by node is indexed; any other costs the server work for every pod event.
        # And no label selector matches both of the ways in which KAI names a pod's group.
        query = {"fieldSelector": f"spec.nodeName={node}"}
        super().__init__(api, "/api/v1/pods", Pod, "the node's pods", query, resync, keep)

    @property
    def pods(self) -> dict[str, Pod]:
        return self.objects
