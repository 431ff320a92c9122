"""`mps-agent reserve`: KAI's reservation entrypoint, with an MPS daemon behind it.

Pods without MPS wait for this pod's UUID annotation too. So once the GPU is known, whatever
goes wrong with MPS is reported as `down`, and never ends the process.
"""

import asyncio
import os
from pathlib import Path

from msgspec import Struct

from mps_agent.errors import AgentError
from mps_agent.gpu.meter import answer
from mps_agent.gpu.model import Gpu, Gpus
from mps_agent.groups.claim import Claim, Mounts
from mps_agent.groups.paths import GroupPaths
from mps_agent.groups.status import GpuStatus, GroupStatus, State
from mps_agent.kube import names
from mps_agent.kube.annotator import Annotator
from mps_agent.kube.api import Api, persist
from mps_agent.kube.departure import Departure
from mps_agent.kube.events import Events
from mps_agent.kube.pod import Metadata, Pod, Spec
from mps_agent.kube.roster import KaiRoster
from mps_agent.kube.sharing import groups_of
from mps_agent.kube.tenancy import Tenancy
from mps_agent.kube.watch import PodWatch
from mps_agent.limits import LimitRequest, Limits
from mps_agent.supervisor.group import Supervisor
from mps_agent.supervisor.spec import Driver, GroupSpec, Options, Rules
from mps_agent.system.logs import Complaint, log
from mps_agent.system.service import Background, Signals
from mps_agent.system.waiting import Changes, in_thread

API_PATIENCE = 2.0


class Settings(Struct, frozen=True):
    root: Path
    namespace: str
    pod_name: str
    group_label: str
    limits: LimitRequest
    options: Options
    mounts: Mounts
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
    def __init__(self, settings: Settings, driver: Driver) -> None:
        self._settings, self._driver = settings, driver
        self._departure: Departure | None = None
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
        group = Supervisor(spec, self._driver, Claim(spec.paths, settings.mounts))
        label = settings.group_label

        def in_group(other: Pod) -> bool:
            return group.name in groups_of(other.metadata.labels, label)

        watch = PodWatch(api, pod.spec.node_name, settings.resync, in_group)
        self._departure = Departure(api, watch, pod, group, label)
        tenancy = Tenancy(group, KaiRoster(watch, pod), settings.rules, events, pod.metadata)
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
                complaint = Complaint(log, "reading the pod")
                pod = await persist(lambda: api.get_pod(namespace, name), complaint)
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
        veto, limits = gpu.objection, Limits()
        try:
            limits = settings.limits.on(gpu.memory_mib)
        except AgentError as error:
            veto = str(error)
        reserved = pod.metadata.annotations.get(names.GPU_UUID)
        if reserved and reserved != gpu.uuid:
            veto = (
                f"this pod reserved {reserved}, but now has {gpu.uuid}. "
                "Delete it, so that KAI reschedules the group's pods."
            )
        return GroupSpec(GroupPaths(settings.root, name), gpu, limits, settings.options, veto)


def _the_only_gpu(gpus: Gpus) -> Gpu:
    if (total := gpus.count()) != 1:
        raise AgentError(
            f"NVML shows {total} GPUs, and a reservation pod must see exactly one. "
            "Check its nvidia.com/gpu limit and runtime class, and that it is not privileged."
        )
    return gpus.describe(0)
