"""Passes a node from a DaemonSet's pod to the next, while its clients run on.

The deleted pod steps out of its DaemonSet, which then makes the next pod. The old agent serves on
until the new one has checked its settings and asks for the node. So a slow image pull or a broken
version leaves no gap. The old pod's keeper then stays for its daemons, which the new agent adopts,
and replaces as their GPUs become idle. `departure.py` says when to stop waiting for the next pod.

The two agents meet at three locks, which the kernel takes back from whichever one dies:

| Lock | Held by |
|---|---|
| `serving` | the agent that has the node's groups |
| `leaving` | that agent too, once it has had SIGTERM and would hand over |
| `asking` | the next pod's agent, once it is ready to take over |
"""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Collection, Iterable
from typing import NoReturn

from mps_agent.k8s.api import Api
from mps_agent.k8s.watch import PodWatch
from mps_agent.linux import files, keeper
from mps_agent.linux.cgroups import placement_of
from mps_agent.linux.clock import clock
from mps_agent.model.paths import succession_lock
from mps_agent.model.settings import NodeAgentSettings
from mps_agent.service.logs import flush_log, log
from mps_agent.service.tasks import all_tasks
from mps_agent.supervisor.group import Group
from mps_agent.tenancy.departure import Departure, Ending, Use, use_of

POLL_INTERVAL = 0.02
LOOK_INTERVAL = 1.0
MOVE_AFTER = 60.0  # without a client, on a GPU that has tenants


class Succession:
    """One agent's part in passing the node on, first as the new one and then as the old."""

    def __init__(self, source: str, settings: NodeAgentSettings) -> None:
        self._daemon_set = settings.daemon_set
        self._paths = {
            role: succession_lock(settings.root, source, role)
            for role in ("serving", "leaving", "asking")
        }
        self._held: dict[str, int] = {}
        self._own_uid = os.getenv("POD_UID", "")
        self._departure = Departure(source, settings.daemon_set, self._own_uid)
        if self._daemon_set:
            keeper.stay_for_daemons(str(self._paths["serving"]))

    def connect(self, api: Api, watch: PodWatch) -> None:
        self._departure.cluster = api, watch

    @property
    def serves(self) -> bool:
        return "serving" in self._held

    async def claim(self) -> bool:
        """Begin to serve the node. Return False if that must be taken over from another agent."""
        if not (self._daemon_set or self._paths["serving"].exists()):
            return True
        for _ in range(3):  # a keeper may be testing the lock
            await asyncio.sleep(POLL_INTERVAL)  # this also lets a pending signal arrive
            if self._hold("serving"):
                return True
        # Without hand-overs, two agents may share a node, each with GPUs of its own.
        return not (self._daemon_set or files.has_live_writer(self._paths["leaving"]))

    async def take_over(self) -> None:
        """Ask the predecessor for the node, and wait until it has let go."""
        log.info("asking the agent of the replaced pod to hand over")
        while not self._hold("serving"):
            self._hold("asking")
            await asyncio.sleep(POLL_INTERVAL)
        self._release("asking")
        os.environ[keeper.LAST_END] = "handed over to the next pod"

    async def wait_for_successor(self, groups: Collection[Group]) -> Ending | None:
        """After SIGTERM, return None once the next pod asks for the node, or else how to end."""
        if not (self._daemon_set and self.serves):
            return Ending.END_CLIENTS
        self._hold("leaving")
        departing = all_tasks.spawn(self._departure.wait(groups))
        try:
            while not files.has_live_writer(self._paths["asking"]):
                if departing.done():
                    log.info("no pod takes over")
                    self._release("leaving")
                    return departing.result()
                await asyncio.sleep(5 * POLL_INTERVAL)
        finally:
            departing.cancel()
        return None

    async def hand_over(self, groups: Iterable[Group], finish_calls: Awaitable[None]) -> NoReturn:
        """End this agent as if it had crashed, which leaves every daemon to be adopted."""
        log.info("handing over to the next pod")
        await finish_calls
        await asyncio.gather(*(group.read_xids() for group in groups))  # or they would be lost
        leave_to_another_pod()

    async def move_when_idle(self, group: Group) -> None:
        """Replace a daemon that runs in a replaced pod, so that this pod can end.

        A process that initialises CUDA in the moment without a daemon gets no limits. So a GPU
        that has tenants must first be without a client for a while.
        """
        await group.until(lambda: group.status.daemon_pid)
        pid = group.status.daemon_pid
        at = placement_of(pid) if pid else None
        if not (at and self._own_uid) or at.pod_uid == self._own_uid:
            return
        busy_at = clock()
        while group.status.daemon_pid == pid:
            if not group.remarks.staying:  # otherwise this pod is no better place
                cluster = self._departure.cluster
                pod = cluster[1].pods.get(at.pod_uid) if cluster else None
                group.remark(replaced_pod=str(pod or at.pod_uid))
                use = use_of([group])
                if use is Use.CLIENTS or group.remarks.setup:  # this pod may be rolled back
                    busy_at = clock()
                elif use is Use.VACANT or clock() > busy_at + MOVE_AFTER:
                    await group.move_if_idle()
            await group.until(lambda: group.status.daemon_pid != pid, LOOK_INTERVAL)
        if not group.remarks.awaits_successor:
            group.remark(replaced_pod=None)

    def _hold(self, role: str) -> bool:
        """Take a lock if it is free, and say whether it is ours. Raises OSError."""
        if role not in self._held:
            path = self._paths[role]
            path.parent.mkdir(0o755, parents=True, exist_ok=True)
            fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            if not files.try_lock(fd):
                os.close(fd)
                return False
            self._held[role] = fd
        return True

    def _release(self, role: str) -> None:
        with contextlib.suppress(KeyError):
            os.close(self._held.pop(role))


def leave_to_another_pod() -> NoReturn:
    """Exit at once. The keeper stays for whatever daemons and servers this pod has."""
    flush_log()
    os._exit(keeper.HANDED_OVER)
