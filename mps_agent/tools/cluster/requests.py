"""The sender's side of `k8s/pod_requests.py`."""

import asyncio
import contextlib
import os
from datetime import UTC, datetime, timedelta

import msgspec

from mps_agent.k8s import names
from mps_agent.k8s.api import Api, ApiError, ignoring
from mps_agent.k8s.pod import Pod
from mps_agent.k8s.pod_requests import (
    PodAnswer,
    PodRequest,
    read_annotation,
    write_annotation,
)
from mps_agent.linux.clock import clock
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.settings import ClusterSettings
from mps_agent.model.status import NODE_SERVICE, GroupStatus
from mps_agent.rundir.admin import Interruption, Progress, Reap, Request, Restart
from mps_agent.tools.cluster.view import Cluster

ANSWER_WITHIN = 10.0
POLL_INTERVAL = 0.25
LIFETIME = 300.0  # of a request, beyond its drain; it also covers clocks that differ
DRAIN_LIFETIME = 3600.0  # without --timeout, since a drain holds new pods even if its sender dies


class RemoteGroup:
    """One group of a cluster, with the pods that take requests about it."""

    def __init__(self, settings: ClusterSettings, name: str) -> None:
        self._runner = asyncio.Runner()
        self._cluster = Cluster(settings)
        view = self._runner.run(self._cluster.look(name))
        (self.first_status,) = view.groups
        self._node_service = view.install.node_services().get(self.first_status.node or "")

    def status(self) -> GroupStatus:
        return self._runner.run(self._cluster.look(self.first_status.full_name)).groups[0]

    def ask(self, request: Request | Reap, progress: Progress) -> str:
        """Send the request, and return the answer. A refusal is raised."""

        async def run() -> str:
            pod = await self._receiver(request)
            return await Exchange(self._cluster.api, pod, self.first_status, request).run(progress)

        return self._runner.run(run())

    async def _receiver(self, request: Request | Reap) -> Pod:
        group = self.first_status
        if isinstance(request, Reap) or group.source == NODE_SERVICE:
            pod, lacking = self._node_service, f"no node service runs on {group.node}."
        else:
            name = group.agent_pod
            pod = await self._cluster.api.get_pod(*name.split("/")) if name else None
            why = group.reason or "run `mps-agent` on the node"
            lacking = f"no pod of mps-agent supervises {group.full_name}: {why}"
        if pod is None:
            raise AgentError(lacking)
        return pod


class Exchange:
    """An exchange writes one request on an agent's pod, and follows it until it is answered."""

    def __init__(self, api: Api, pod: Pod, group: GroupStatus, request: Request | Reap) -> None:
        self._api = api
        self._pod = pod
        self._group = group
        self._key = names.REQUEST_PREFIX + group.name
        seconds = LIFETIME
        if isinstance(request, Interruption) and request.drain:
            seconds += DRAIN_LIFETIME if request.timeout is None else min(request.timeout, 1e9)
        self._request = PodRequest(
            id=os.urandom(8).hex(),
            request=msgspec.to_builtins(request),
            deadline=datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=seconds),
            daemon=group.daemon_pid if isinstance(request, Restart) and group.live else None,
        )

    async def run(self, progress: Progress) -> str:
        try:
            await write_annotation(self._api, self._pod, self._key, self._request)
            answer = await self._follow(progress)
        except ApiError as error:
            cure = f"It may be carried out until {self._request.deadline:%F %R} UTC. See `status`."
            if error.status == 403:
                cure = "Ask for the chart's operator role."
            raise AgentError(f"the request is not answered: {error}", cure) from error
        finally:
            with contextlib.suppress(AgentError):  # then it ends at its deadline
                await self._read_answer()  # a write that failed may still have landed
                while not await self._withdraw():
                    await self._read_answer()
        if answer.exit_status:
            raise (UsageError if answer.exit_status == 2 else AgentError)(answer.message)
        return answer.message

    async def _follow(self, progress: Progress) -> PodAnswer:
        began = reached = clock()
        said = ""
        while datetime.now(UTC) < self._request.deadline + timedelta(seconds=LIFETIME):
            await asyncio.sleep(POLL_INTERVAL if clock() - began < ANSWER_WITHIN else 1)
            try:
                answer = await self._read_answer()
            except ApiError as error:
                if error.status == 403 or clock() - reached > ANSWER_WITHIN:
                    raise
                continue
            reached = clock()
            if answer and answer.exit_status is not None:
                return answer
            if not self._is_current():
                name = self._group.full_name
                raise AgentError(f"someone else has replaced or removed this request for {name}.")
            if answer and answer.message not in ("", said):
                progress(said := answer.message)
            if not answer and clock() - began > ANSWER_WITHIN and await self._withdraw():
                raise self._silence(f"did not answer in {ANSWER_WITHIN:g} s, so nothing was done")
        raise self._silence("has fallen silent; `kubectl mps events` shows what it has done")

    async def _read_answer(self) -> PodAnswer | None:
        """Read the pod again, and return its answer to this request."""
        meta = self._pod.metadata
        pod = await self._api.get_pod(meta.namespace, meta.name)
        if pod is None or pod.metadata.uid != meta.uid or pod.finished:
            raise AgentError(f"pod {self._pod} went away before it answered.")
        self._pod = pod
        answer = read_annotation(pod, names.ANSWER_PREFIX + self._group.name, PodAnswer)
        return answer if answer and answer.id == self._request.id else None

    def _is_current(self) -> bool:
        current = read_annotation(self._pod, self._key, PodRequest)
        return current is not None and current.id == self._request.id

    async def _withdraw(self) -> bool:
        """Remove the request, unless another has its place. False means: read the pod again."""
        with ignoring(409):
            if self._is_current():
                pod, key = self._pod, self._key
                self._pod = await write_annotation(self._api, pod, key, None, if_unchanged=True)
            return True
        return False

    def _silence(self, what: str) -> AgentError:
        meta = self._pod.metadata
        return AgentError(
            f"the agent of {self._group.full_name} {what}",
            "It may be starting, hung, or cut off from the API server. Read `kubectl logs -n "
            f"{meta.namespace} {meta.name}`.",
        )
