"""Removes the directories of groups that are gone. A wrong removal would cut tenants off."""

import asyncio
from pathlib import Path

from mps_agent.k8s.api import Api
from mps_agent.linux.files import is_listening
from mps_agent.linux.logs import FailureLog, log
from mps_agent.model.errors import AgentError
from mps_agent.model.paths import GroupPaths
from mps_agent.model.status import State
from mps_agent.rundir.lock import GroupBusy, GroupLock
from mps_agent.rundir.status import groups_under, read_status


class Sweeper:
    def __init__(self, api: Api, root: Path, node: str | None, label: str) -> None:
        self._api, self._root, self._node, self._label = api, root, node, label

    async def run(self, interval: float) -> None:
        failure_log = FailureLog(log, "sweeping")
        while True:
            failures = []
            for paths in filter(_looks_abandoned, groups_under(self._root)):
                try:
                    await self._sweep(paths)
                except GroupBusy:
                    pass
                except (AgentError, OSError) as error:
                    failures.append(error)
            failure_log.about(failures)
            await asyncio.sleep(interval)

    async def _sweep(self, paths: GroupPaths) -> None:
        # The cheap question first. The second is answered by etcd, and covers unbound pods too.
        here = {"fieldSelector": f"spec.nodeName={self._node}"} if self._node else {}
        for query in (here | {"resourceVersion": "0"}, {}):
            found = await self._api.list_pods(
                "/api/v1/pods", labelSelector=f"{self._label}={paths.name}", **query
            )
            if not all(pod.finished for pod in found.items):
                return
        claim = GroupLock(paths)
        try:
            claim.take(furnish=False)
            if _looks_abandoned(paths):
                claim.remove()
                log.info("removed group %s, which no pod carries", paths.name)
        finally:
            claim.release()


def _looks_abandoned(paths: GroupPaths) -> bool:
    """No pod ever carries a group of `run` or the device plugin, yet containers may mount it."""
    status = read_status(paths)
    return (
        status.state is State.UNSUPERVISED
        and status.source in (None, "reserve")
        and not is_listening(paths.control_socket)
    )
