"""The agent's side of `k8s/pod_requests.py`: it takes requests from its own pod's annotations."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Mapping
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec

from mps_agent.k8s import names
from mps_agent.k8s.api import Api, ignoring, persist
from mps_agent.k8s.pod_requests import PodAnswer, PodRequest, read_annotation, write_annotation
from mps_agent.k8s.watch import PodWatch
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.paths import is_group_name
from mps_agent.model.text import listing, plain
from mps_agent.rundir import admin
from mps_agent.service.logs import FailureLog, group_log, log
from mps_agent.service.tasks import Tasks, all_tasks
from mps_agent.supervisor.group import Group

# Takes a group's name and a request, and returns the answer.
Handler = Callable[[str, PodRequest, admin.Progress], Coroutine[object, object, str]]
T = TypeVar("T")

_ASK_AGAIN = "See `kubectl mps status`, and ask again if need be."


def understand(asked: PodRequest, kind: type[T]) -> T:
    try:
        return msgspec.convert(asked.request, kind)
    except ValueError as error:
        raise UsageError(f"this version does not understand the request: {error}.") from None


def for_groups(groups: Callable[[], Iterable[Group]]) -> Handler:
    """Return an agent's handler, which restarts, stops and starts its groups."""

    async def handle(name: str, asked: PodRequest, progress: admin.Progress) -> str:
        known = {group.desired.name: group for group in groups()}
        if name not in known:
            raise UsageError(f"there is no group {name} here", f"The groups are {listing(known)}.")
        if asked.daemon not in (None, known[name].status.daemon_pid):
            cause = f"daemon {asked.daemon} of {name} has ended meanwhile, so nothing was done"
            raise AgentError(cause, _ASK_AGAIN)
        allowed: Any = admin.Restart | admin.Stop | admin.Start
        return await known[name].request(understand(asked, allowed), progress)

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
        if not (pod := self._watch.pods.get(self._uid)):
            return {}
        return {
            name: request
            for key in pod.metadata.annotations
            if is_group_name(name := key.removeprefix(names.REQUEST_PREFIX)) and name != key
            if (request := read_annotation(pod, key, PodRequest))
        }

    async def _serve(self, name: str, asked: PodRequest) -> None:
        pod = self._watch.pods.get(self._uid)
        last = read_annotation(pod, names.ANSWER_PREFIX + name, PodAnswer)
        try:
            if last and last.id == asked.id:  # an earlier agent process has taken it
                if last.exit_status is not None:
                    return
                cause = f"the agent of {name} has restarted meanwhile, and does not repeat this"
                raise AgentError(cause, _ASK_AGAIN)
            await self._answer(name, asked, "")
            outcome = await self._carry_out(name, asked), 0
        except AgentError as error:
            outcome = str(error), error.exit_status
        await self._answer(name, asked, *outcome)

    async def _carry_out(self, name: str, asked: PodRequest) -> str:
        seconds = (asked.deadline - datetime.now(UTC)).total_seconds()
        if seconds <= 0:
            cure = "If it was made just now, compare the clocks of the node and of your machine."
            raise AgentError("the request is past its deadline, so nothing was done", cure)
        group_log(name).info("taking request %s from the pod's annotation", plain(asked.id, 40))
        progress: asyncio.Queue[str] = asyncio.Queue()

        async def report() -> None:  # in a task of its own, so that the work waits for no write
            while True:
                await self._answer(name, asked, await progress.get())

        reporting = self._tasks.once("reporting progress", report())
        try:
            async with asyncio.timeout(seconds):
                return await self._handler(name, asked, progress.put_nowait)
        except TimeoutError:
            cure = "For a longer drain, give --timeout."
            raise AgentError("the request was called off at its deadline", cure) from None
        finally:
            reporting.cancel()

    async def _answer(
        self, name: str, asked: PodRequest, message: str, exit_status: int | None = None
    ) -> None:
        """Write on the pod as the watch shows it, so that no late write hides a newer answer."""
        key = names.ANSWER_PREFIX + name
        answer = PodAnswer(asked.id, plain(message, 4000), exit_status)

        async def write() -> None:
            while pod := self._watch.pods.get(self._uid):
                with ignoring(409):
                    await write_annotation(self._api, pod, key, answer, if_unchanged=True)
                    return
                await self._watch.changes.until(lambda: self._watch.pods.get(self._uid) is not pod)

        await persist(write, FailureLog(log, "answering a request"))
