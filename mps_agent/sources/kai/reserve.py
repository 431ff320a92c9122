"""`mps-agent reserve`: KAI's reservation entrypoint, with an MPS daemon behind it.

Pods without MPS wait for this pod's UUID annotation too. So once the GPU is known, whatever
goes wrong with MPS is reported as `down`, and never ends the process.
"""

import asyncio
import os
from pathlib import Path

from msgspec import Struct

from mps_agent.k8s import names
from mps_agent.k8s.api import Api, persist
from mps_agent.k8s.events import Events
from mps_agent.k8s.pod import Metadata, Pod, Spec
from mps_agent.k8s.tenancy import Tenancy
from mps_agent.k8s.watch import PodWatch
from mps_agent.linux.logs import FailureLog, log
from mps_agent.linux.service import Background, Signals
from mps_agent.linux.waiting import Changes, in_thread
from mps_agent.model.errors import AgentError
from mps_agent.model.gpu import Gpu, Gpus
from mps_agent.model.limits import LimitRequest, Limits
from mps_agent.model.paths import GroupPaths
from mps_agent.model.status import GpuStatus, GroupStatus, State
from mps_agent.nvml.device import answer
from mps_agent.rundir.lock import ContainerMounts, GroupLock
from mps_agent.sources.kai.annotator import Annotator
from mps_agent.sources.kai.sharing import groups_of
from mps_agent.sources.kai.shutdown import ReservationShutdown
from mps_agent.sources.kai.tenants import KaiTenants
from mps_agent.supervisor.desired import Backend, GroupSpec, Options, Rules
from mps_agent.supervisor.group import Group

API_PATIENCE = 2.0


class Settings(Struct, frozen=True):
    root: Path
    namespace: str
    pod_name: str
    group_label: str
    limits: LimitRequest
    options: Options
    mounts: ContainerMounts
    rules: Rules
    resync: int

    @property
    def pod_as_told(self) -> Pod | None:
        """The pod as far as the webhook's variables tell it."""
        uid, node, group = (os.getenv(n) for n in ("POD_UID", "NODE_NAME", names.GROUP_VARIABLE))
        if not (uid and node and group):
            return None
        metadata = Metadata(
            self.pod_name,
            self.namespace,
            uid,
            labels={self.group_label: group},
            annotations={names.GPU_UUID: os.getenv(names.RESERVED_GPU_VARIABLE, "")},
        )
        return Pod(metadata, Spec(node_name=node))


class Reservation:
    def __init__(self, settings: Settings, driver: Backend) -> None:
        self._settings, self._driver = settings, driver
        self._departure: ReservationShutdown | None = None
        self._tasks = Background()

    async def run(self, signals: Signals) -> None:
        await signals.race(self._start())
        await signals.changes.until(lambda: signals.stops)
        if self._departure:
            await self._departure.run()
        log.info("stopped")

    async def _start(self) -> None:
        settings = self._settings
        finding, connecting = in_thread(_the_only_gpu, self._driver.gpus), in_thread(Api)
        gpu, api = await answer(finding), await connecting
        pod = await self._own_pod(api)
        events = Events(api)
        try:
            spec = self._spec(pod, gpu)
        except AgentError as error:
            log.error("no MPS daemon can run: %s", error)
            found = GpuStatus(gpu.uuid, gpu.name, gpu.memory_mib)
            down = GroupStatus(name="", state=State.DOWN, reason=str(error), gpu=found)
            self._tasks.run(Annotator(api, events, pod, lambda: down, Changes()).run())
            return
        group = Group(spec, self._driver, GroupLock(spec.paths, settings.mounts))
        label = settings.group_label

        def in_group(other: Pod) -> bool:
            return group.name in groups_of(other.metadata.labels, label)

        watch = PodWatch(api, pod.spec.node_name, settings.resync, in_group)
        self._departure = ReservationShutdown(api, watch, pod, group, label)
        tenancy = Tenancy(group, KaiTenants(watch, pod), settings.rules, events, pod.metadata)
        group.start()
        self._tasks.run(Annotator(api, events, pod, lambda: group.status, group.changes).run())
        self._tasks.run(watch.run())
        self._tasks.run(tenancy.run(api))

    async def _own_pod(self, api: Api) -> Pod:
        namespace, name = self._settings.namespace, self._settings.pod_name
        told = self._settings.pod_as_told
        try:
            # A container that restarts during an API outage has tenants waiting for its daemon.
            async with asyncio.timeout(API_PATIENCE if told else None):
                failure_log = FailureLog(log, "reading the pod")
                pod = await persist(lambda: api.get_pod(namespace, name), failure_log)
        except TimeoutError:
            pod = told
        if pod is None or (told and told.metadata.uid != pod.metadata.uid):
            raise AgentError(
                f"pod {namespace}/{name} is gone or has been replaced. "
                "If it should exist, check POD_NAME and POD_NAMESPACE."
            )
        return pod

    def _spec(self, pod: Pod, gpu: Gpu) -> GroupSpec:
        settings = self._settings
        name = pod.metadata.labels.get(settings.group_label)
        if not name:
            raise AgentError(
                f"the pod has no {settings.group_label} label to name its group. "
                "If KAI uses another label, set --group-label."
            )
        blocker, limits = gpu.blocker, Limits()
        try:
            limits = settings.limits.on(gpu.memory_mib)
        except AgentError as error:
            blocker = str(error)
        reserved = pod.metadata.annotations.get(names.GPU_UUID)
        if reserved and reserved != gpu.uuid:
            blocker = (
                f"this pod reserved {reserved}, but now has {gpu.uuid}. "
                "Delete it, so that KAI reschedules the group's pods."
            )
        return GroupSpec(GroupPaths(settings.root, name), gpu, limits, settings.options, blocker)


def _the_only_gpu(gpus: Gpus) -> Gpu:
    if (total := gpus.count()) != 1:
        raise AgentError(
            f"NVML shows {total} GPUs, and a reservation pod must see exactly one. "
            "Check its nvidia.com/gpu limit and runtime class, and that it is not privileged."
        )
    return gpus.describe(0)
