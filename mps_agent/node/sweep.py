"""Removes the directories of groups that are gone. A wrong removal would cut tenants off."""

import asyncio
from pathlib import Path

from mps_agent.errors import AgentError
from mps_agent.groups.claim import Claim, GroupBusy
from mps_agent.groups.paths import GroupPaths, groups_under
from mps_agent.groups.status import State, read_status
from mps_agent.kube.api import Api
from mps_agent.system.files import is_listening
from mps_agent.system.logs import Complaint, log


class Sweeper:
    def __init__(self, api: Api, root: Path, node: str | None, label: str) -> None:
        self._api, self._root, self._node, self._label = api, root, node, label

    async def run(self, interval: float) -> None:
        complaint = Complaint(log, "sweeping")
        while True:
            failures = []
            for paths in filter(_looks_abandoned, groups_under(self._root)):
                try:
                    await self._sweep(paths)
                except GroupBusy:
                    pass
                except (AgentError, OSError) as error:
                    failures.append(error)
            complaint.about(failures)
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
        claim = Claim(paths)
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
