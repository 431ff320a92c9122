"""This module has the agent's pod replaced when a MIG instance appears that it cannot open.

From container toolkit 1.18, a container gets only the instances that existed when it was made. The
next pod gets the new ones too, and takes over as in a rolling upgrade, so no client notices.
"""

import contextlib
from collections.abc import Callable

from mps_agent.k8s.api import Api, ApiError
from mps_agent.k8s.pod import Metadata
from mps_agent.linux.gpu_nodes import closed_mig_nodes
from mps_agent.service.logs import FailureLog, log

LOOK_INTERVAL = 5.0


class MigAccess:
    def __init__(self, api: Api, own_pod: Callable[[], Metadata | None]) -> None:
        self._api = api
        self._own_pod = own_pod
        self._at_start: set[str] | None = None  # the next pod could not open these either
        self._last: set[str] = set()
        self._failure_log = FailureLog(log, "replacing this pod for a new MIG instance")

    async def look(self) -> None:
        with contextlib.suppress(OSError):  # the layout is changing
            closed, last = closed_mig_nodes(), self._last
            self._last = closed
            if self._at_start is None:
                self._at_start = closed
            elif closed == last and closed - self._at_start:
                await self._replace_pod()

    async def _replace_pod(self) -> None:
        if (pod := self._own_pod()) and pod.deletion_grace_period_seconds is None:
            try:
                await self._api.evict(pod)
                log.info("making way for a new pod, which can open the new MIG instances")
            except ApiError as error:
                self._failure_log.failed(f"{error} Delete the pod, which ends no client.")
