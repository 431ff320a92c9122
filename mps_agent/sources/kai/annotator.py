"""Keeps the reservation pod's annotations in step with its group, with an Event per change."""

import asyncio
from collections.abc import Callable

from mps_agent import __version__
from mps_agent.k8s import names
from mps_agent.k8s.api import Api, ApiError, persist, pod_path
from mps_agent.k8s.events import Events
from mps_agent.k8s.pod import Pod
from mps_agent.linux.logs import FailureLog, log
from mps_agent.linux.waiting import Changes
from mps_agent.model.status import GroupStatus, State
from mps_agent.model.text import plain

FIRST_WITHIN = 5.0  # KAI's binder gives up after 40 s, and those include the image pull
SETTLE = 0.5  # a daemon that is back within this time is no news


def annotations(status: GroupStatus, reserved_uuid: str | None) -> dict[str, str]:
    """A UUID that KAI has seen is never changed: its pods are bound to that GPU."""
    no_daemon_yet = status.state is State.STARTING and status.daemon_pid is None
    wanted = {
        names.STATE: State.DOWN.value if no_daemon_yet else status.state.value,
        names.REASON: plain(status.reason or "the daemon has not started yet" * no_daemon_yet),
        names.VERSION: __version__,
    }
    if reserved_uuid in (None, status.gpu.uuid):
        wanted[names.GPU_UUID] = str(status.gpu.uuid)
        wanted[names.GPU_MEMORY] = str(status.gpu.memory_mib)
    if status.simulated:
        wanted[names.SIMULATED] = "true"
    return wanted


class Annotator:
    def __init__(
        self,
        api: Api,
        events: Events,
        pod: Pod,
        status: Callable[[], GroupStatus],
        changes: Changes,
    ) -> None:
        self._api, self._meta, self._status, self._changes = api, pod.metadata, status, changes
        self._events = events
        self._written = self._meta.annotations

    async def run(self) -> None:
        """Returns only when the pod is gone."""
        failure_log = FailureLog(log, "annotating the pod")
        await self._changes.until(lambda: self._status().state is not State.STARTING, FIRST_WITHIN)
        while await persist(self._patch, failure_log):
            await self._changes.until(self._outdated)
            await asyncio.sleep(SETTLE)
        log.warning("pod %s is gone or has been replaced; annotating no more", self._meta.name)

    def _wanted(self) -> dict[str, str]:
        return annotations(self._status(), self._meta.annotations.get(names.GPU_UUID) or None)

    def _outdated(self) -> bool:
        return not self._wanted().items() <= self._written.items()

    async def _patch(self) -> bool:
        if not self._outdated():
            return True
        meta, wanted = self._meta, self._wanted()
        self._written = {}  # a patch that times out may still have landed
        # With the UID in the patch, the API server refuses it for a successor of the same name.
        patch = {"metadata": {"uid": meta.uid, "annotations": wanted}}
        try:
            await self._api.call("PATCH", pod_path(meta.namespace, meta.name), Pod, body=patch)
        except ApiError as error:
            if error.status in (404, 409, 422):
                pod = await self._api.get_pod(meta.namespace, meta.name)
                if pod is None or pod.metadata.uid != meta.uid:
                    return False
            raise
        self._written = wanted
        state, reason = wanted[names.STATE], wanted[names.REASON]
        message = f"MPS is {state}: {reason}" if reason else f"MPS is {state}"
        self._events.post(meta, f"Mps{state.title()}", message, state in ("down", "degraded"))
        return True
