"""Supervises all of a node's GPUs for a source that hands them to the kubelet."""

import asyncio
import contextlib
import functools
import math
import os
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from mps_agent.inject import ContainerEdits, needs_shared_shm
from mps_agent.k8s.api import Api
from mps_agent.k8s.pod import Metadata
from mps_agent.k8s.pod_events import PodEvents
from mps_agent.k8s.watch import PodWatch
from mps_agent.model.client_options import ClientOptions, planning_variables
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.gpu import Gpu
from mps_agent.model.limits import Limits
from mps_agent.model.paths import ContainerMounts, gpu_shm
from mps_agent.model.settings import NodeAgentSettings, ReserveSettings
from mps_agent.model.status import State
from mps_agent.model.text import sentences
from mps_agent.rundir.gate import gate_blocker
from mps_agent.rundir.shm import WITHOUT_MOUNT_RIGHTS, mounting
from mps_agent.service.lifecycle import Signals
from mps_agent.service.logs import log
from mps_agent.service.tasks import all_tasks
from mps_agent.supervisor.desired import Desired
from mps_agent.supervisor.group import Group
from mps_agent.supervisor.manager import SetupStep
from mps_agent.supervisor.root import Backend
from mps_agent.supervisor.selection import MachineGroups, Selection, as_configured
from mps_agent.tenancy import gpu_access
from mps_agent.tenancy.containers import NO_CDI_CURE
from mps_agent.tenancy.departure import Ending
from mps_agent.tenancy.follower import TenantFollower, with_tenants
from mps_agent.tenancy.gpu_access import DeviceList
from mps_agent.tenancy.remote_requests import RequestServer, for_groups
from mps_agent.tenancy.source import TenantSource
from mps_agent.tenancy.succession import Succession, leave_to_another_pod


def node_name() -> str:
    if not (name := os.environ.get("NODE_NAME")):
        raise UsageError("NODE_NAME is not set", "Give it the node's name.")
    return name


def node_pods(api: Api) -> PodWatch:
    """Return a watch on this node's pods, which has not been started."""
    return PodWatch(api, node_name(), ReserveSettings.resync.default)


async def _nothing() -> None:
    pass


def _has_started(group: Group) -> bool:
    return not group.remarks.setup and group.status.state is not State.STARTING


class NodeAgent:
    """What the device plugin and the DRA driver share: groups, edits and gate."""

    def __init__(
        self,
        source: str,
        settings: NodeAgentSettings,
        backend: Backend,
        runtime_reads_cdi: bool = False,
    ) -> None:
        self._source = source
        self._settings = settings
        self._backend = backend
        self._machine = MachineGroups(source, settings, backend, adjust=self._with_tenants)
        self._devices = DeviceList(settings, runtime_reads_cdi)
        self._followers: dict[str, TenantFollower] = {}  # by the GPU's UUID
        self._found_gpus = asyncio.Event()
        self._succession = Succession(source, settings)
        self.manager = self._machine.manager
        self.groups = self.manager.groups
        self.tasks = all_tasks.branch()

    async def run(
        self,
        signals: Signals,
        connect: SetupStep,
        before_take_over: SetupStep = _nothing,
        before_hand_over: Callable[[], Awaitable[None]] = _nothing,
    ) -> None:
        """Supervise until a signal. `connect` makes the source's own parts, and calls `serve`.

        The other two let a source pass the kubelet's calls from one pod to the next.
        """
        succession = self._succession
        first, rest = (connect,), (self._serve_metrics, self._find_gpus)

        async def take_over() -> None:
            """Fail now if at all, while the old agent still serves."""
            for step in first:
                await step()
            await self._machine.check(await self._selection())
            await before_take_over()
            await succession.take_over()

        self.tasks.every("checking how containers get the GPUs", 2, self._follow_access)
        try:
            if not await succession.claim():
                if not signals.stops:
                    await signals.race(take_over())
                if not succession.serves:
                    leave_to_another_pod()
                await self.manager.start(*rest)
            elif self._settings.daemon_set:  # it may adopt clients, so no signal cuts this short
                await self.manager.start(*first, *rest)
            else:
                await signals.race(self.manager.start(*first, *rest))
            if path := self._settings.ready_file:
                self.tasks.keep("showing that it is ready", lambda: self._show_ready(path))
            await signals.until_stopped()
            match await succession.wait_for_successor(self.groups.values()):
                case None:
                    await succession.hand_over(self.groups.values(), before_hand_over())
                case Ending.LEAVE:  # a client may have come in this very moment
                    await self.manager.close(drain_timeout=math.inf)
                case Ending.END_CLIENTS:
                    await self.manager.close(self._settings.drain_timeout, signals.is_urgent)
        finally:
            self.tasks.cancel()

    async def until_serving(self, patience: float) -> None:
        """Wait until the agent has its groups, which it may first have to take over."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._found_gpus.wait(), patience)

    @property
    def has_found_gpus(self) -> bool:
        return self._found_gpus.is_set()

    async def _show_ready(self, path: Path) -> None:
        for group in list(self.groups.values()):
            await group.until(functools.partial(_has_started, group))
        path.touch()

    def serve(
        self,
        api: Api | None,
        watch: PodWatch | None,
        tenants: TenantSource,
        offer: Callable[[Group], None],
    ) -> None:
        """Join each group to its tenants, and call `offer` with it."""
        events = PodEvents(api) if api else None
        uid = os.getenv("POD_UID", "")

        def own_pod() -> Metadata | None:
            pod = watch.pods.get(uid) if watch else None
            return pod.metadata if pod else None

        def add(group: Group) -> None:
            gpus = self._backend.gpus
            siblings = self.groups.values
            follower = TenantFollower(
                group, tenants, self._settings, gpus, events, own_pod, siblings
            )
            self._followers[group.desired.gpu.uuid] = follower
            follower.start(api)
            self._publish_access(group)
            group.tasks.keep("moving the daemon", lambda: self._succession.move_when_idle(group))
            offer(group)

        if api and watch:
            watch.start(self.tasks)
            self._succession.connect(api, watch)
            if uid:
                RequestServer(api, watch, uid, for_groups(self.groups.values)).start(self.tasks)
            if self._settings.uses_mig and self._settings.daemon_set:
                look = gpu_access.MigAccess(api, own_pod).look
                self.tasks.every("looking for new MIG instances", gpu_access.LOOK_INTERVAL, look)
        self.manager.for_each_group(add)

    def edits(self, group: Desired, share: Limits, options: ClientOptions) -> ContainerEdits:
        """Return all that a container with this share needs."""
        paths = group.paths
        return ContainerEdits(
            group.variables(share, options),
            str(paths.pipe),
            str(gpu_shm(group.root, group.gpu.uuid)) if self.shares_shm(group.gpu) else None,
            access=self._devices.access(group.gpu),
            daemon_link=str(paths.daemon_link(group.gpu.uuid)),
        )

    def whole_gpu_edits(self, groups: Sequence[Desired]) -> ContainerEdits:
        """Return what gives a container several whole GPUs. MPS would serve it from only one."""
        smallest = min((group.gpu for group in groups), key=lambda gpu: gpu.memory_mib)
        access = self._devices.access(*(group.gpu for group in groups))
        told = planning_variables(smallest.memory_mib, smallest.whole_mib)
        return ContainerEdits(told, None, access=access)

    def shares_shm(self, gpu: Gpu) -> bool:
        """Say whether this GPU's tenants get their server's /dev/shm."""
        wanted = self._settings.shared_shm
        return needs_shared_shm(gpu.driver_version) if wanted == "auto" else wanted == "true"

    def reports_for_node(self, group: Desired) -> bool:
        """Say whether this group reports the pods whose share is on a GPU that the node lacks."""
        return self.has_found_gpus and group.gpu.uuid == min(self.groups, default=None)

    async def gate(self, desired: Desired, share: Limits, uid: int | None, patience: float) -> None:
        """Wait until a container would get its GPU and this share, or refuse with the reason."""
        if (access := self._devices.status(desired.gpu)).problem:
            raise AgentError(access.problem, access.cure)
        blocker = functools.partial(gate_blocker, desired.paths.pipe, share, uid=uid)
        await self.groups[desired.gpu.uuid].until(lambda: not blocker(), patience)
        if why := blocker():
            raise AgentError(f"waiting for {desired.name}: {why}")

    async def whole_gpu_gate(self, groups: Sequence[Desired], patience: float) -> None:
        """Wait until processes without MPS would run on these GPUs, or refuse with the reason."""

        def blocker(group: Group) -> str | None:
            if not group.status.takes_work:
                return group.status.explanation or "it takes no new work"
            return "it is still in exclusive compute mode" if group.may_be_exclusive else None

        async def wait_for(group: Group) -> None:
            await group.until(lambda: not blocker(group), patience)
            if why := blocker(group):
                raise AgentError(f"waiting for {group.desired.name}: {why}")

        await asyncio.gather(*(wait_for(self.groups[each.gpu.uuid]) for each in groups))

    async def _selection(self) -> Selection:
        def describe(gpus: Sequence[Gpu]) -> list[Desired]:
            return [
                self._with_tenants(as_configured(g, self._source, self._settings)) for g in gpus
            ]

        return Selection(self._settings, describe)

    async def _find_gpus(self) -> None:
        await self._machine.apply(self._selection)
        self._found_gpus.set()

    def _with_tenants(self, desired: Desired) -> Desired:
        limited = replace(desired, thread_limit=self._settings.thread_limit)
        return with_tenants(limited, self._settings, self._mounts(desired.gpu))

    def _mounts(self, gpu: Gpu) -> ContainerMounts:
        settings = self._settings
        shm = gpu_shm(settings.root, gpu.uuid) if self.shares_shm(gpu) else None
        launcher = mounting(shm) if shm else ()
        # A MIG instance's server may need CAP_SYS_ADMIN to open that instance.
        if settings.shared_shm != "false" and os.geteuid() == 0 and not gpu.instance:
            launcher += WITHOUT_MOUNT_RIGHTS
        return ContainerMounts(settings.selinux_label, shm, launcher=launcher)

    async def _serve_metrics(self) -> None:
        if self._settings.metrics_port:
            from mps_agent.metrics import serve_group_metrics

            serve_group_metrics(self._settings, self._settings.metrics_port, self.tasks)

    async def _follow_access(self) -> None:
        for group in self.groups.values():
            self._publish_access(group)

    def _runtime_drops_our_mounts(self) -> bool:
        """Say whether containers run, and none has its pipe. One alone may have left its root."""
        followers = (each for uuid, each in self._followers.items() if uuid in self.groups)
        seen = [wiring for each in followers for wiring in each.wiring.values() if wiring]
        return self._source == "dra" and bool(seen) and not any(each.pipe_mounts for each in seen)

    def _publish_access(self, group: Group) -> None:
        """Tell the group its strategy. A problem with that keeps new work off the GPU."""
        gpu = group.desired.gpu
        access = self._devices.status(gpu)
        if not access.problem and self._runtime_drops_our_mounts():
            problem = "the runtime has started a container without the mounts of its share"
            access = replace(access, problem=problem, cure=NO_CDI_CURE)
        if access != group.remarks.access:
            log.info("containers get %s by the strategy %s", gpu, access.strategy)
            if trouble := access.problem or access.warning:
                log.warning("%s", sentences(trouble, access.cure))
            group.remark(access=access)
