"""Keeps the reservation pod's annotations in step with its group."""

import asyncio
import os
from collections.abc import Callable

from mps_agent import __version__
from mps_agent.k8s.api import Api, ApiError, persist
from mps_agent.k8s.pod import Metadata
from mps_agent.k8s.pod_events import PodEvents
from mps_agent.model.codes import Code, Reason
from mps_agent.model.status import GroupStatus, State
from mps_agent.model.text import plain, sentences
from mps_agent.service.logs import FailureLog, log
from mps_agent.sources.kai import names
from mps_agent.supervisor.group import Group

FIRST_WITHIN = 5.0  # KAI's binder gives up after 40 s, and those include the image pull
SETTLE = 0.5  # a daemon that is back within this time is no news


def annotations(
    status: GroupStatus, reserved_uuid: str | None, thread_factor: float
) -> dict[str, str]:
    """Return the pod's annotations. A UUID that KAI has seen stays: its pods are bound to it."""
    if status.state is State.STARTING and status.daemon_pid is None:
        reason = status.reason or "the daemon has not started yet"
        status = status.because(State.DOWN, Reason(status.reason_code or Code.NOT_REPORTED, reason))
    wanted = {
        names.STATE: status.state.value,
        names.REASON: plain(sentences(status.reason, status.cure)),
        names.REASON_CODE: str(status.reason_code),
        names.TAKES_WORK: "true" if status.takes_work else "false",
        names.VERSION: __version__,
        names.THREAD_FACTOR: f"{thread_factor:g}",
    }
    if checksum := os.getenv(names.SETTINGS_VARIABLE):
        wanted[names.SETTINGS] = checksum
    if reserved_uuid in (None, status.gpu.uuid):
        wanted[names.GPU_UUID] = str(status.gpu.uuid)
        sizes = {names.GPU_MEMORY: status.gpu.memory_mib, names.SMS: status.gpu.sms}
        sizes[names.GPU_TOTAL] = status.gpu.whole_mib
        wanted |= {key: str(size) for key, size in sizes.items() if size}
    if status.simulated:
        wanted[names.SIMULATED] = "true"
    return wanted


class Annotator:
    def __init__(self, api: Api, events: PodEvents, pod: Metadata, thread_factor: float) -> None:
        self._thread_factor = thread_factor
        self._api = api
        self._events = events
        self._meta = pod
        self._written = pod.annotations
        self._failure_log = FailureLog(log, "annotating the pod")

    async def follow(self, group: Group) -> None:
        """Write each change, until the pod is gone."""
        await group.until(lambda: group.status.state is not State.STARTING, FIRST_WITHIN)
        while await self.write(lambda: group.status):
            await group.until(lambda: self._news(group.status))
            await asyncio.sleep(SETTLE)
        log.warning("pod %s is gone or has been replaced; annotating no more", self._meta.name)

    async def write(self, status: Callable[[], GroupStatus]) -> bool:
        """Write the latest status, through any outage. Return False if the pod is gone."""
        return await persist(lambda: self._patch(status()), self._failure_log)

    def _news(self, status: GroupStatus) -> dict[str, str] | None:
        reserved_uuid = self._meta.annotations.get(names.GPU_UUID) or None
        wanted = annotations(status, reserved_uuid, self._thread_factor)
        return None if wanted.items() <= self._written.items() else wanted

    async def _patch(self, status: GroupStatus) -> bool:
        meta = self._meta
        wanted = self._news(status)
        if wanted is None:
            return True
        self._written = {}  # a patch that times out may still have landed
        try:
            await self._api.annotate(meta, wanted)
        except ApiError as error:
            if error.status in (404, 409, 422):
                pod = await self._api.get_pod(meta.namespace, meta.name)
                if pod is None or pod.metadata.uid != meta.uid:
                    return False
            raise
        self._written = wanted
        state = wanted[names.STATE]
        reason = wanted[names.REASON]
        message = f"MPS is {state}: {reason}" if reason else f"MPS is {state}"
        self._events.post(meta, f"Mps{state.title()}", message, state in ("down", "degraded"))
        return True
