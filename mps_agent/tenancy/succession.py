"""This module passes a node from a DaemonSet's pod to the next, while its clients run on.

The deleted pod steps out of its DaemonSet, which then makes the next pod. The old agent serves on
until the new one has checked its settings and asks for the node. So a slow image pull or a broken
version leaves no gap. The old pod's keeper then stays for its daemons, which the new agent adopts,
and replaces as their GPUs become idle.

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
from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import NoReturn
from urllib.parse import quote

from msgspec import Struct, field

from mps_agent.k8s import names
from mps_agent.k8s.api import Api, ApiError, pod_path
from mps_agent.k8s.pod import Pod
from mps_agent.k8s.watch import PodWatch
from mps_agent.linux import files, keeper
from mps_agent.linux.cgroups import placement_of
from mps_agent.linux.clock import clock
from mps_agent.model.paths import succession_lock
from mps_agent.model.settings import NodeAgentSettings
from mps_agent.service.logs import FailureLog, flush_log, log
from mps_agent.service.tasks import all_tasks
from mps_agent.supervisor.group import Group

POLL_INTERVAL = 0.02
LOOK_INTERVAL = 1.0
DELETION_WITHIN = 2.0  # our watch may be behind the kubelet's
SUCCESSOR_WITHIN = 15.0  # a DaemonSet's controller takes well under a second
MOVE_AFTER = 60.0  # without a client, on a GPU that has tenants


class _Generation(Struct, frozen=True, rename="camel"):
    generation: int = 0
    deletion_timestamp: str = ""


class _Progress(Struct, frozen=True, rename="camel"):
    observed_generation: int = 0
    desired_number_scheduled: int = 0
    current_number_scheduled: int = 0


class DaemonSet(Struct, frozen=True):
    """This is the API's DaemonSet, as far as it tells whether a pod is still to come."""

    metadata: _Generation = field(default_factory=_Generation)
    status: _Progress = field(default_factory=_Progress)

    @property
    def lacks_a_pod(self) -> bool:
        """Whether it has a pod to make, as when a quota or a policy refuses the new one."""
        status = self.status
        is_behind = status.observed_generation < self.metadata.generation
        lacks = is_behind or status.current_number_scheduled < status.desired_number_scheduled
        return lacks and not self.metadata.deletion_timestamp


def is_agent_pod(pod: Pod, components: Collection[str]) -> bool:
    labels = pod.metadata.labels
    key, _, chart = names.CHART_SELECTOR.partition("=")
    return labels.get(key) == chart and labels.get(names.COMPONENT) in components


class Succession:
    """This is one agent's part in passing the node on, first as the new one and then as the old."""

    def __init__(self, source: str, settings: NodeAgentSettings) -> None:
        self._source = source
        self._daemon_set = settings.daemon_set
        self._paths = {
            role: succession_lock(settings.root, source, role)
            for role in ("serving", "leaving", "asking")
        }
        self._held: dict[str, int] = {}
        self._own_uid = os.getenv("POD_UID", "")
        self._cluster: tuple[Api, PodWatch] | None = None
        self._failure_log = FailureLog(log, "making way for the next pod")
        if self._daemon_set:
            keeper.stay_for_daemons(str(self._paths["serving"]))

    def connect(self, api: Api, watch: PodWatch) -> None:
        self._cluster = api, watch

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

    async def wait_for_successor(self, groups: Callable[[], Iterable[Group]]) -> bool:
        """After SIGTERM, return True once the next pod asks for the node, or False if none will."""
        if not (self._daemon_set and self.serves):
            return False
        self._hold("leaving")
        expecting = all_tasks.spawn(self._while_one_is_expected(groups))
        try:
            while not files.has_live_writer(self._paths["asking"]):
                if expecting.done():
                    log.info("no pod takes over: %s", expecting.result())
                    self._release("leaving")
                    return False
                await asyncio.sleep(5 * POLL_INTERVAL)
        finally:
            expecting.cancel()
        return True

    async def hand_over(self, groups: Iterable[Group], finish_calls: Awaitable[None]) -> NoReturn:
        """End this agent as if it had crashed, which leaves every daemon to be adopted."""
        log.info("handing over to the next pod")
        await finish_calls
        await asyncio.gather(*(group.read_xids() for group in groups))  # or they would be lost
        leave_to_another_pod()

    async def _while_one_is_expected(self, groups: Callable[[], Iterable[Group]]) -> str:
        """Step out of the DaemonSet, and return why no successor is to be expected any more.

        While the API server is silent, the agent serves on. The kubelet's own deadline ends it.
        """
        began = expected_at = clock()
        while True:
            if self._cluster:
                api, watch = self._cluster
                own = watch.pods.get(self._own_uid)
                if own and own.deleted:
                    for group in groups():
                        group.remark(replaced_pod=str(own), awaits_successor=True)
                    try:
                        if await self._is_expected(api, watch, own):
                            expected_at = clock()
                    except ApiError as error:
                        self._failure_log.failed(error)
                        if error.status not in (401, 403, 404):  # those follow an uninstall
                            expected_at = clock()
                elif not (watch.connected or await self._is_uninstalled(api)):
                    began = expected_at = clock()
                elif clock() > began + DELETION_WITHIN:
                    return "this pod is not being replaced"
                if clock() > expected_at + SUCCESSOR_WITHIN:
                    return f"the DaemonSet has made none for this node in {SUCCESSOR_WITHIN:g} s"
                await watch.changes.next(LOOK_INTERVAL)
            else:
                await asyncio.sleep(LOOK_INTERVAL)

    async def _is_expected(self, api: Api, watch: PodWatch, own: Pod) -> bool:
        """Say whether the node has a next pod, or will get one. Raises ApiError."""
        meta = own.metadata
        if watch.connected and any(
            is_agent_pod(pod, [self._source])
            and pod.metadata.namespace == meta.namespace
            and not (pod.deleted or pod.finished)
            for pod in watch.pods.values()
        ):
            return True
        name = quote(self._daemon_set or "", safe="")
        path = f"/apis/apps/v1/namespaces/{meta.namespace}/daemonsets/{name}"
        daemon_set = await api.call("GET", path, DaemonSet)
        if meta.labels.get(names.COMPONENT) != names.REPLACED_AGENT:
            await self._step_out(api, own)
            return True
        return daemon_set.lacks_a_pod or not watch.connected

    async def _step_out(self, api: Api, own: Pod) -> None:
        """Leave the DaemonSet, which makes no pod for a node that has one, even a deleted one."""
        meta = own.metadata
        patch = {"metadata": {"uid": meta.uid, "labels": {names.COMPONENT: names.REPLACED_AGENT}}}
        try:
            await api.call("PATCH", pod_path(meta.namespace, meta.name), Pod, body=patch)
        except ApiError as error:  # a policy may refuse it, and that must end no client
            self._failure_log.failed(error)

    async def _is_uninstalled(self, api: Api) -> bool:
        """Say whether the API server answers, and no longer knows our account or its rights."""
        try:
            await api.call("GET", "/api/v1/pods", bytes, {"limit": "1"})
        except ApiError as error:
            return error.status in (401, 403)
        return False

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
            if not group.remarks.awaits_successor:  # otherwise this pod is no better place
                pod = self._cluster[1].pods.get(at.pod_uid) if self._cluster else None
                group.remark(replaced_pod=str(pod or at.pod_uid))
                tenancy = group.desired.tenancy
                is_vacant = tenancy and tenancy.known and not (tenancy.tenants or tenancy.expected)
                if group.status.clients or group.remarks.setup:  # this pod may be rolled back
                    busy_at = clock()
                elif is_vacant or clock() > busy_at + MOVE_AFTER:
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
