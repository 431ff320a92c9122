"""Takes tenants' shares down to their group, and its findings out to them."""

import asyncio
import contextlib
import functools
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from mps_agent.inject import VISIBLE_DEVICES
from mps_agent.k8s.api import Api
from mps_agent.k8s.pod import Metadata
from mps_agent.k8s.pod_events import PodEvents
from mps_agent.linux.cgroups import placement_of
from mps_agent.model.codes import ViolationKind
from mps_agent.model.paths import ContainerMounts
from mps_agent.model.settings import TenantSettings
from mps_agent.model.status import Violation
from mps_agent.model.text import listing
from mps_agent.nvml.api import Gpus
from mps_agent.rundir import shm
from mps_agent.service.deadlines import SingleFlight, in_thread
from mps_agent.supervisor.desired import Desired, Tenancy
from mps_agent.supervisor.group import Group
from mps_agent.tenancy import containers
from mps_agent.tenancy.enforcement import DriverTotals, Evictor
from mps_agent.tenancy.notifier import Notifier
from mps_agent.tenancy.source import TenantSource

READ_DEADLINE = 5.0
CLEAR_INTERVAL = 2.0  # a pod that was deleted by force can still write for a moment


def with_tenants(desired: Desired, settings: TenantSettings, mounts: ContainerMounts) -> Desired:
    """Make a group one that containers mount, and whose tenants are not known yet."""
    return replace(
        desired,
        node=os.getenv("NODE_NAME"),
        tenancy=Tenancy(hold_down=settings.hold_down),
        mounts=mounts,
        thread_factor=settings.thread_factor,
    )


def on_other_gpus(group: Group, siblings: Iterable[Group]) -> Iterator[Violation]:
    """Yield the group's tenants that have processes on a GPU of which they have no share."""
    strays = defaultdict(list)  # by the pod's UID and the GPU
    for other in siblings:
        processes = (*other.status.clients, *other.status.other_processes)
        for pid in (p.pid for p in processes if other is not group and not p.pod):
            at = placement_of(pid)
            if at and all(tenant.uid != at.pod_uid for tenant in other.desired.tenants):
                strays[at.pod_uid, other.desired.gpu].append(pid)
    for (uid, gpu), pids in strays.items():
        if tenant := next((each for each in group.desired.tenants if each.uid == uid), None):
            message = (
                f"{tenant} has its share of {group.desired.gpu}, but runs on {gpu} "
                f"(pid {listing(pids)})"
            )
            cure = f"Delete the pod. If it sets {VISIBLE_DEVICES}, remove that first."
            pod = tenant.namespace, tenant.name, uid
            yield Violation(ViolationKind.WRONG_GPU.value, message, *pod, pids, cure=cure)


class TenantFollower:
    """The follower keeps one group's tenants current, posts their Events and enforces shares."""

    def __init__(
        self,
        group: Group,
        source: TenantSource,
        settings: TenantSettings,
        gpus: Gpus,
        events: PodEvents | None,
        own_pod: Callable[[], Metadata | None],
        siblings: Callable[[], Iterable[Group]] = lambda: (),
    ) -> None:
        """Take, with `siblings`, the other groups of the same agent."""
        self._siblings = siblings
        self._group = group
        self._source = source
        self._settings = settings
        self._notifier = (
            Notifier(group, events, own_pod, source.shared_shm_cure) if events else None
        )
        self.wiring: dict[str, containers.Wiring | None] = {}  # by the id of a running container
        self._evictor = Evictor(group, source, settings)
        self._totals = DriverTotals(group, gpus)

    def start(self, api: Api | None) -> None:
        tasks = self._group.tasks
        tasks.keep("following the tenants", self._follow, self._forget)
        tasks.keep("looking at new containers", self._look_at_containers)
        if self._notifier:
            tasks.keep("posting Events", self._notifier.run)
        if (mounts := self._group.desired.mounts) and (directory := mounts.shm):
            tasks.keep("clearing /dev/shm", lambda: self._clear_shm(directory))
        if api:
            tasks.keep("evicting", lambda: self._evictor.run(api))
        if self._settings.driver_totals and not self._group.desired.gpu.instance:  # MIG has none
            tasks.keep("setting driver limits", self._totals.run)

    async def _follow(self) -> None:
        source = self._source
        while True:
            desired = self._group.desired
            tenancy = source.tenancy(desired)
            explained = {each.pod_uid for each in tenancy.violations}
            others = [tenant for tenant in tenancy.tenants if tenant.uid not in explained]
            found = (
                *tenancy.violations,
                *on_other_gpus(self._group, self._siblings()),
                *containers.unwired(others, self.wiring),
            )
            tenancy = replace(tenancy, hold_down=self._settings.hold_down, violations=found)
            self._group.update(replace(desired, tenancy=tenancy))
            await source.changes.next(timeout=1)

    async def _look_at_containers(self) -> None:
        """Read each container once, since its mounts and its first variables stay as they are."""
        group, reading = self._group, SingleFlight()
        while True:
            tenants = group.desired.tenants
            running = set(filter(None, map(containers.container_id, tenants)))
            self.wiring = {id: seen for id, seen in self.wiring.items() if id in running}
            if new := running - self.wiring.keys():
                with contextlib.suppress(OSError):  # it is tried again
                    name = group.desired.name
                    self.wiring |= await reading.run(
                        READ_DEADLINE, containers.read_wiring, new, name
                    )
                await asyncio.sleep(1)  # pods that start together share the next look
            else:
                await group.until(functools.partial(self._has_other_tenants, tenants))

    def _has_other_tenants(self, before: object) -> bool:
        return self._group.desired.tenants is not before

    def _forget(self) -> None:
        unknown = Tenancy(hold_down=self._settings.hold_down)
        self._group.update(replace(self._group.desired, tenancy=unknown))

    async def _clear_shm(self, directory: Path) -> None:
        """Whenever the GPU has no MPS pod, delete what its pods left in the shared /dev/shm."""
        group = self._group
        while await group.until(self._is_vacant):
            if directory.is_symlink():  # other GPUs' pods still use it, so this GPU moves out
                if await group.move_if_idle():
                    shm.make_own(directory)
            elif directory.is_dir() and shm.left_by_tenants(directory):
                await in_thread(shm.remove_older, directory, time.time_ns())
            await group.until(lambda: not self._is_vacant(), CLEAR_INTERVAL)

    def _is_vacant(self) -> bool:
        tenancy = self._group.desired.tenancy
        if not (tenancy and tenancy.known) or tenancy.expected or self._group.status.clients:
            return False
        return not any(tenant.mps for tenant in tenancy.tenants)
