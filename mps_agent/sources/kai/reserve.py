"""`mps-agent reserve` is KAI's reservation entrypoint, with an MPS daemon behind it.

Pods without MPS wait for this pod's UUID annotation too. So once the GPU is known, whatever
goes wrong with MPS is reported as `down`, and never ends the process.
"""

import asyncio
import contextlib
import os
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from mps_agent.k8s.api import Api, persist
from mps_agent.k8s.pod import Metadata, Pod, PodSpec
from mps_agent.k8s.pod_events import PodEvents
from mps_agent.k8s.watch import PodWatch
from mps_agent.model.codes import Code
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.gpu import Gpu
from mps_agent.model.limits import Limits
from mps_agent.model.paths import SHM_MOUNT, ContainerMounts, GroupPaths, check_group_name
from mps_agent.model.settings import ReserveSettings
from mps_agent.model.status import GpuStatus, GroupStatus, State
from mps_agent.model.text import listing
from mps_agent.nvml.inventory import ask
from mps_agent.rundir.status import read_status
from mps_agent.service.deadlines import SingleFlight, in_thread
from mps_agent.service.lifecycle import Signals
from mps_agent.service.logs import FailureLog, log
from mps_agent.service.tasks import all_tasks
from mps_agent.sources.kai import names
from mps_agent.sources.kai.annotator import FIRST_WITHIN, Annotator
from mps_agent.sources.kai.pod_tenants import KaiTenants
from mps_agent.sources.kai.sharing import groups_of
from mps_agent.sources.kai.shutdown import ReservationShutdown
from mps_agent.supervisor.desired import Desired
from mps_agent.supervisor.group import Group
from mps_agent.supervisor.manager import GroupManager, Wanted
from mps_agent.supervisor.root import Backend, Root, Scope
from mps_agent.tenancy.follower import TenantFollower, with_tenants
from mps_agent.tenancy.remote_requests import RequestServer, for_groups

API_PATIENCE = 2.0


class Reservation:
    """Has one group, which this pod's label names, and KAI's pods as tenants."""

    def __init__(self, settings: ReserveSettings, backend: Backend) -> None:
        if missing := [name for name in ("POD_NAME", "POD_NAMESPACE") if not os.getenv(name)]:
            raise UsageError(
                f"`reserve` needs {' and '.join(missing)}, as KAI sets for a reservation pod",
                "On a plain host, use `mps-agent run`.",
            )
        self._settings = settings
        self._backend = backend
        self._name = os.environ["POD_NAME"]
        self._namespace = os.environ["POD_NAMESPACE"]
        self._shutdown: ReservationShutdown | None = None
        self._tasks = all_tasks.branch()
        owner = f"reserve {self._namespace}/{self._name}"
        scope = Scope(settings.root, "reserve", owner, settings.simulate)
        self._manager = GroupManager(Root(scope, backend, self._with_tenants))

    async def run(self, signals: Signals) -> None:
        await signals.race(self._manager.start(self._reserve, self._check_adopted_gpu))
        await signals.until_stopped()
        if self._shutdown:
            self._manager.tasks.cancel()
            await self._shutdown.run()
            log.info("stopped")
        else:
            await self._manager.close()

    async def _check_adopted_gpu(self) -> None:
        if not self._manager.adopted:
            return
        for uuid in list(self._manager.groups):
            if (found := await self._only_uuid()) != uuid:
                raise AgentError.of(Code.GPU_CHANGED, uuid, found)

    async def _reserve(self) -> None:
        settings = self._settings
        label = self._settings.group_label
        connecting = in_thread(Api)
        if live := settings.live_settings:
            with contextlib.suppress(UsageError, OSError):  # following the file reports that
                read_live_settings(settings, live)
        # A daemon that still runs is in this very container, so NVML has nothing new to say.
        adopted = next(iter(self._manager.groups.values()), None)
        uuid = adopted.desired.gpu.uuid if adopted else await self._only_uuid()
        try:
            api = await connecting
        except OSError:  # no thread is to be had, and it only saves time
            api = Api()
        pod = await self._own_pod(api)
        events = PodEvents(api)
        annotator = Annotator(api, events, pod.metadata, settings.thread_factor)
        gpu = adopted.desired.gpu if adopted else await self._describe(uuid, annotator)
        try:
            desired = self._desired(pod, gpu.as_found())
        except AgentError as error:
            if adopted:
                raise
            log.error("no MPS daemon can run: %s", error)
            down = GroupStatus(name="", state=State.DOWN, gpu=gpu.status())
            down = down.because(State.DOWN, error.reason(Code.BAD_SETTING))
            self._tasks.keep("annotating the pod", lambda: annotator.write(lambda: down))
            return
        if adopted:  # the pod's label can change, but its tenants have mounted the old name
            desired = replace(desired, name=adopted.desired.name)
        await self._manager.converge(Wanted([desired]), wait_for_lock=True)
        (group,) = self._manager.groups.values()

        def in_group(other: Pod) -> bool:
            return desired.name in groups_of(other.metadata.labels, label)

        watch = PodWatch(api, pod.spec.node_name, settings.resync, in_group)
        self._shutdown = ReservationShutdown(api, watch, pod, group, label)
        self._tasks.keep("annotating the pod", lambda: annotator.follow(group))
        watch.start(self._tasks)
        RequestServer(api, watch, pod.metadata.uid, for_groups(lambda: [group])).start(self._tasks)
        tenants = KaiTenants(watch, pod)
        gpus = self._backend.gpus
        TenantFollower(group, tenants, settings, gpus, events, lambda: pod.metadata).start(api)
        if live:
            follow = partial(apply_live_settings, settings, live, group)
            group.tasks.every("following the live settings", LOOK_INTERVAL, follow)
        if settings.metrics_port:
            self._serve_metrics(desired.name, settings.metrics_port)

    def _serve_metrics(self, group: str, port: int) -> None:
        from mps_agent.metrics import serve_group_metrics

        def only_ours(root: Path) -> list[GroupStatus]:
            return [read_status(GroupPaths(root, group))]

        try:
            serve_group_metrics(self._settings, port, self._tasks, only_ours)
        except AgentError as error:
            log.error("%s", error)

    async def _only_uuid(self) -> str:
        gpus = self._backend.gpus
        if (total := await ask(gpus.count)) != 1:
            raise AgentError(
                f"NVML shows {total} GPUs, and a reservation pod must see exactly one",
                "Check its nvidia.com/gpu limit and runtime class, and that it is not privileged.",
            )
        return await ask(gpus.uuid, 0)

    async def _describe(self, uuid: str, annotator: Annotator) -> Gpu:
        """Read the GPU. While that fails, KAI gets the UUID all the same."""
        calls = SingleFlight()
        failure_log = FailureLog(log, "reading the GPU")
        while True:
            try:
                return await calls.run(FIRST_WITHIN, self._backend.gpus.describe, 0)
            except (AgentError, OSError) as error:
                why = getattr(error, "cause", str(error)) or "NVML does not answer"
            failure_log.failed(why)
            down = GroupStatus(name="", state=State.DOWN, gpu=GpuStatus(uuid))
            await annotator.write(partial(down.because, State.DOWN, Code.GPU_UNHEALTHY.reason(why)))
            await asyncio.sleep(1)

    async def _own_pod(self, api: Api) -> Pod:
        told = self._pod_from_variables()
        try:
            # A container that restarts during an API outage has tenants waiting for its daemon.
            async with asyncio.timeout(API_PATIENCE if told else None):
                failure_log = FailureLog(log, "reading the pod")
                pod = await persist(lambda: api.get_pod(self._namespace, self._name), failure_log)
        except TimeoutError:
            pod = told
        if pod is None or (told and told.metadata.uid != pod.metadata.uid):
            raise AgentError(
                f"pod {self._namespace}/{self._name} is gone or has been replaced",
                "If it should exist, check POD_NAME and POD_NAMESPACE.",
            )
        return pod

    def _pod_from_variables(self) -> Pod | None:
        """Return the pod as far as the webhook's variables describe it."""
        uid, node, group = (os.getenv(n) for n in ("POD_UID", "NODE_NAME", names.GROUP_VARIABLE))
        if not (uid and node and group):
            return None
        labels = {self._settings.group_label: group}
        annotations = {names.GPU_UUID: os.getenv(names.RESERVED_GPU_VARIABLE, "")}
        metadata = Metadata(
            self._name, self._namespace, uid, labels=labels, annotations=annotations
        )
        return Pod(metadata, PodSpec(node_name=node))

    def _desired(self, pod: Pod, gpu: Gpu) -> Desired:
        settings = self._settings
        name = pod.metadata.labels.get(settings.group_label)
        if not name:
            raise AgentError(
                f"the pod has no {settings.group_label} label to name its group",
                "If KAI uses another label, set --group-label.",
            )
        blocker = gpu.blocker.reason(Code.UNSUITABLE_GPU) if gpu.blocker else None
        try:
            gpu = settings.sized(gpu)
            limits = settings.limits_on(gpu)
        except UsageError as error:
            limits = Limits()
            blocker = error.reason(Code.BAD_SETTING)
        reserved = pod.metadata.annotations.get(names.GPU_UUID)
        if reserved and reserved != gpu.uuid:
            blocker = Code.GPU_CHANGED.reason(reserved, gpu.uuid)
        desired = Desired(
            check_group_name(name),
            gpu,
            "reserve",
            settings.root,
            settings.of_group(),
            limits,
            blocker=blocker,
        )
        return self._with_tenants(desired)

    def _with_tenants(self, desired: Desired) -> Desired:
        settings = self._settings
        shm = Path(SHM_MOUNT) if settings.shm_volume else None
        mounts = ContainerMounts(settings.selinux_label, shm, settings.shm_volume)
        return with_tenants(desired, settings, mounts)


# These reach a running reservation through the chart's ConfigMap, which the kubelet keeps current.
# Settings that size shares or need a capability are not among them.
LIVE = ("on_violation", "violation_grace", "wedge_recovery")
LOOK_INTERVAL = 2.0


def read_live_settings(settings: ReserveSettings, path: Path) -> dict[str, object]:
    """Apply the file to the settings, all or nothing, and return the values that it has replaced.

    Without the file, as after an uninstall, the last values stay. A newer chart may add keys.
    """
    try:
        texts = msgspec.json.decode(path.read_bytes(), type=dict[str, str])
        declared = settings.declared()
        given = {name: declared[name].parse(texts[name]) for name in LIVE if name in texts}
    except FileNotFoundError:
        return {}
    except (msgspec.DecodeError, UsageError) as error:
        raise UsageError(f"keeping the last settings, since {path} is wrong: {error}") from None
    before = {name: getattr(settings, name) for name in given}
    vars(settings).update(given)
    return {name: old for name, old in before.items() if old != given[name]}


async def apply_live_settings(settings: ReserveSettings, path: Path, group: Group) -> None:
    """Apply the file to a running group. Its other parts read the settings as they go."""
    if not (before := read_live_settings(settings, path)):
        return
    group.update(replace(group.desired, settings=settings.of_group()))
    before.pop("wedge_recovery", None)  # the group records a change of its own settings
    if changes := [
        f"{name} from {old} to {getattr(settings, name)}" for name, old in before.items()
    ]:
        message = f"the configuration changed {listing(changes).lower()}"
        group.events.record(Code.SETTINGS_CHANGED, message)
