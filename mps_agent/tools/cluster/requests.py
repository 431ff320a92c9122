"""This module sends a request to a pod. `tenancy/remote_requests.py` explains the exchange."""

import asyncio
import contextlib
import os

import msgspec
from msgspec.structs import replace

from mps_agent.k8s import names
from mps_agent.k8s.api import Api, ApiError
from mps_agent.k8s.pod import Pod
from mps_agent.k8s.pod_requests import (
    LEASE,
    PodAnswer,
    PodRequest,
    read_annotation,
    write_annotation,
)
from mps_agent.linux.clock import clock
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.settings import ClusterSettings
from mps_agent.model.status import NODE_SERVICE, GroupStatus
from mps_agent.rundir.admin import Progress, Reap, Request
from mps_agent.tools.cluster.view import Cluster

RENEW_EVERY = LEASE / 4
POLL_INTERVAL = 0.25


class RemoteGroup:
    """This is one group of a cluster, with the pods that take requests about it."""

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
        self._request = PodRequest(os.urandom(8).hex(), msgspec.to_builtins(request))

    async def run(self, progress: Progress) -> str:
        try:
            await write_annotation(self._api, self._pod, self._key, self._request)
            return await self._follow(progress)
        except ApiError as error:
            if error.status == 403:
                raise AgentError(f"{error}", "Ask for the chart's operator role.") from error
            raise AgentError(
                f"{error}",
                f"The agent calls the request off within {LEASE:g} s, unless it has been carried "
                "out. See `kubectl mps status`.",
            ) from error
        finally:
            with contextlib.suppress(AgentError):  # then the request lapses by itself
                await self._write(None, reread=True)

    async def _follow(self, progress: Progress) -> str:
        began = renewed = heard = clock()
        last = PodAnswer(self._request.id)
        while True:
            try:
                answer = await self._answer()
                if answer and answer.exit_status == 0:
                    return answer.message
                if answer and answer.exit_status is not None:
                    raise (UsageError if answer.exit_status == 2 else AgentError)(answer.message)
                if answer is None and clock() - began > LEASE:
                    raise self._unanswered()
                if answer and answer != last:
                    if answer.message and answer.message != last.message:
                        progress(answer.message)
                    last, heard = answer, clock()
                if clock() - heard > 3 * LEASE:  # time enough for a hung agent to be replaced
                    raise AgentError(
                        f"the agent of {self._group.full_name} has fallen silent, so the request "
                        "is withdrawn",
                        "`kubectl mps events` shows whether it was carried out.",
                    )
                if answer and (not self._request.token or clock() - renewed > RENEW_EVERY):
                    await self._renew(answer.token)
                    renewed = clock()
            except ApiError as error:
                if error.status == 403 or clock() - renewed > LEASE:
                    raise
            await asyncio.sleep(POLL_INTERVAL if clock() - began < LEASE else 1)

    async def _answer(self) -> PodAnswer | None:
        """Read the pod again, and return its answer to this request."""
        meta = self._pod.metadata
        pod = await self._api.get_pod(meta.namespace, meta.name)
        if pod is None or pod.metadata.uid != meta.uid or pod.finished:
            raise AgentError(f"pod {self._pod} went away before it answered.")
        self._pod = pod
        answer = read_annotation(pod, names.ANSWER_PREFIX + self._group.name, PodAnswer)
        answer = answer if answer and answer.id == self._request.id else None
        if not self._is_current() and not (answer and answer.exit_status is not None):
            raise AgentError(
                f"someone else has replaced or removed this request for {self._group.full_name}."
            )
        return answer

    def _is_current(self) -> bool:
        current = read_annotation(self._pod, self._key, PodRequest)
        return current is not None and current.id == self._request.id

    async def _renew(self, token: str) -> None:
        old = self._request
        # The first token stays, or a second agent process could carry the request out again.
        new = replace(old, token=old.token or token, renewals=old.renewals + 1)
        self._request = new  # a write that times out may still have landed
        await self._write(new)

    async def _write(self, request: PodRequest | None, reread: bool = False) -> None:
        """Change the annotation, unless another sender's request has taken its place."""
        while True:
            if reread:
                await self._answer()
            if not self._is_current():
                return
            try:
                await write_annotation(self._api, self._pod, self._key, request, if_unchanged=True)
                return
            except ApiError as error:
                if error.status != 409:
                    raise
                reread = True

    def _unanswered(self) -> AgentError:
        meta = self._pod.metadata
        return AgentError(
            f"the agent of {self._group.full_name} did not answer in {LEASE:g} s, so nothing was "
            "done",
            "It may be starting, hung, or cut off from the API server. Read `kubectl logs -n "
            f"{meta.namespace} {meta.name}`.",
        )
