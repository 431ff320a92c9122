"""This module takes the requests of `kubectl mps` from annotations on this process's own pod.

An annotation outlasts both its sender and the agent process, and their clocks may differ. So a
request alone does nothing. The agent answers it with a random token, and acts only if the sender
puts that token into the request in time, and only while the sender keeps renewing it. A later
agent process does not know the token, so it never repeats the request.
"""

import asyncio
import contextlib
import itertools
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from typing import Any, TypeVar

import msgspec

from mps_agent.k8s import names
from mps_agent.k8s.api import Api, persist
from mps_agent.k8s.pod_requests import (
    LEASE,
    PodAnswer,
    PodRequest,
    read_annotation,
    write_annotation,
)
from mps_agent.k8s.watch import PodWatch
from mps_agent.linux.clock import clock
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.paths import is_group_name
from mps_agent.model.text import listing, plain
from mps_agent.rundir import admin
from mps_agent.service.logs import FailureLog, group_log, log
from mps_agent.service.tasks import Tasks, all_tasks
from mps_agent.supervisor.group import Group

# This takes a group's name and a request as on `agent.sock`, and returns the answer.
Handler = Callable[[str, Mapping[str, object], admin.Progress], Coroutine[object, object, str]]
T = TypeVar("T")


def understand(request: Mapping[str, object], kind: type[T]) -> T:
    try:
        return msgspec.convert(request, kind)
    except ValueError as error:
        raise UsageError(f"this version does not understand the request: {error}.") from None


def for_groups(groups: Callable[[], Iterable[Group]]) -> Handler:
    """Return an agent's handler, which restarts, stops and starts its groups."""

    async def handle(name: str, request: Mapping[str, object], progress: admin.Progress) -> str:
        known = {group.desired.name: group for group in groups()}
        if name not in known:
            raise UsageError(f"there is no group {name} here", f"The groups are {listing(known)}.")
        allowed: Any = admin.Restart | admin.Stop | admin.Start
        return await known[name].request(understand(request, allowed), progress)

    return handle


class RequestServer:
    """The server finds requests in the watch that is open anyway, so it adds no idle traffic."""

    def __init__(self, api: Api, watch: PodWatch, pod_uid: str, handler: Handler) -> None:
        self._api = api
        self._watch = watch
        self._uid = pod_uid
        self._handler = handler
        self._tasks = all_tasks.branch()
        self._serving: dict[str, tuple[str, asyncio.Task[None]]] = {}  # by group: id and task

    def start(self, tasks: Tasks) -> None:
        tasks.keep("taking requests", self._run)

    async def _run(self) -> None:
        while True:
            requests = self._requests()
            for name, (id, task) in list(self._serving.items()):
                if name not in requests or requests[name].id != id:
                    task.cancel()  # it was withdrawn or replaced
                    del self._serving[name]
            for name in requests.keys() - self._serving.keys():
                task = self._tasks.once("serving a request", self._serve(name, requests[name]))
                self._serving[name] = requests[name].id, task
            await self._watch.changes.next()

    def _requests(self) -> Mapping[str, PodRequest]:
        pod = self._watch.pods.get(self._uid)
        return {
            name: request
            for key in (pod.metadata.annotations if pod else ())
            if is_group_name(name := key.removeprefix(names.REQUEST_PREFIX)) and name != key
            if (request := read_annotation(pod, key, PodRequest))
        }

    async def _serve(self, name: str, first: PodRequest) -> None:
        pod = self._watch.pods.get(self._uid)
        key = names.ANSWER_PREFIX + name
        last = read_annotation(pod, key, PodAnswer)
        if pod is None or (last and last.id == first.id and last.exit_status is not None):
            return
        token = os.urandom(8).hex()
        numbers = itertools.count()

        async def say(message: str, exit_status: int | None = None) -> None:
            answer = PodAnswer(first.id, token, plain(message, 4000), exit_status, next(numbers))
            with contextlib.suppress(TimeoutError):  # by then the sender has given up
                async with asyncio.timeout(LEASE):
                    failure_log = FailureLog(log, "answering a request")
                    await persist(
                        lambda: write_annotation(self._api, pod, key, answer), failure_log
                    )

        try:
            if first.token:
                raise AgentError(
                    f"the agent of {name} was restarted during the request, and does not repeat it",
                    "See `kubectl mps status`, and ask again if need be.",
                )
            expiry = clock() + LEASE
            await say("")
            confirmed = await self._renewal(name, token, first, expiry)
            outcome = await self._carry_out(name, confirmed, say), 0
        except AgentError as error:
            outcome = str(error), error.exit_status
        # A sender that still renews has missed the outcome: an earlier write may have landed late.
        with contextlib.suppress(AgentError):
            while True:
                await say(*outcome)
                await self._renewal(name, token, self._requests().get(name, first), clock() + LEASE)

    async def _renewal(self, name: str, token: str, last: PodRequest, expiry: float) -> PodRequest:
        """Wait for the sender's next sign of life. It is too late if we were paused meanwhile."""
        while clock() < expiry:
            request = self._requests().get(name)
            if request and request != last and (request.id, request.token) == (last.id, token):
                return request
            await self._watch.changes.next(expiry - clock())
        raise AgentError(f"the request was called off: its sender was silent for {LEASE:g} s.")

    async def _carry_out(
        self, name: str, request: PodRequest, say: Callable[[str], Awaitable[None]]
    ) -> str:
        group_log(name).info("taking request %s from the pod's annotation", plain(request.id, 40))
        progress: asyncio.Queue[str] = asyncio.Queue()

        async def follow_sender(last: PodRequest) -> None:
            while True:
                last = await self._renewal(name, request.token, last, clock() + LEASE)
                progress.put_nowait("")

        async def report() -> None:
            message = ""
            while True:
                message = await progress.get() or message
                await say(message)

        # Progress has its own task, so that a slow API server cannot delay calling the work off.
        work = self._tasks.spawn(self._handler(name, request.request, progress.put_nowait))
        helpers = self._tasks.spawn(follow_sender(request)), self._tasks.spawn(report())
        try:
            done, _ = await asyncio.wait([work, *helpers], return_when="FIRST_COMPLETED")
            if not work.done():
                done.pop().result()  # a helper ends only by raising
            return work.result()
        finally:
            for task in (work, *helpers):
                task.cancel()
