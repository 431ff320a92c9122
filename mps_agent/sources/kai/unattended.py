"""The node service speaks for a group that has lost both its agent and its daemon.

It tells the group's pods through Events, and everyone else through `unattended.json`, which counts
only while the node service holds it. This covers the device plugin's and DRA's groups too.
"""

import asyncio
import contextlib
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from mps_agent.k8s.api import Api, persist
from mps_agent.k8s.pod import Metadata, Pod
from mps_agent.k8s.pod_events import PodEvents
from mps_agent.linux import files
from mps_agent.linux.clock import clock
from mps_agent.model.events import event_reason, violation_code
from mps_agent.model.paths import GroupPaths
from mps_agent.model.settings import NodeSettings
from mps_agent.model.status import GroupStatus, TenantStatus, Unattended, Violation, ViolationKind
from mps_agent.rundir.lock import is_locked
from mps_agent.rundir.status import groups_under, read_status
from mps_agent.service.logs import FailureLog, log
from mps_agent.sources.kai.sharing import groups_of, is_wired
from mps_agent.supervisor.violations import without_daemon

LOOK_INTERVAL = 2.0


def what_is_left(last: GroupStatus, pods: Sequence[Pod], settings: NodeSettings) -> Unattended:
    """Return those of the node's pods that a dead group still has, and their violations."""
    staying = {pod.metadata.uid: pod for pod in pods if not (pod.finished or pod.deleted)}
    tenants = {(each.uid, each.container): each for each in last.tenants if each.uid in staying}
    labelled = [
        pod
        for pod in staying.values()
        if last.name in groups_of(pod.metadata.labels, settings.group_label)
    ]
    reservations = [pod for pod in labelled if pod.metadata.namespace == settings.kai_namespace]
    for meta in (pod.metadata for pod in labelled if pod not in reservations and is_wired(pod)):
        tenants.setdefault(
            (meta.uid, None), TenantStatus(meta.namespace, meta.name, meta.uid, True)
        )
    # Nobody measures their use now.
    unmeasured = [
        replace(each, memory_mib=None, sm_percent=None, containers=[], mps_observed=False)
        for each in tenants.values()
    ]
    violations = list(without_daemon(unmeasured))
    if labelled and not reservations:
        violations = list(map(_without_reservation, violations))
    return Unattended(tenants=unmeasured, violations=violations)


def _without_reservation(violation: Violation) -> Violation:
    message = (
        f"the reservation of {violation.namespace}/{violation.pod} is gone, and with it the MPS "
        "daemon, so its containers cannot start, and a new process in a running one has no limits"
    )
    cure = "Delete the pod: KAI does not make the reservation again for it."
    return replace(violation, kind=ViolationKind.NO_RESERVATION.value, message=message, cure=cure)


class UnattendedGroups:
    """This task asks the API server only while a dead group may have pods."""

    def __init__(self, api: Api, settings: NodeSettings, node: str) -> None:
        self._api = api
        self._settings = settings
        self._node = node
        self._events = PodEvents(api)
        self._files: dict[str, files.LiveFile] = {}  # by group
        self._told: set[tuple[str | None, str]] = set()  # each pod's UID, with the violation's kind
        self._failure_log = FailureLog(log, "reporting the pods of dead groups")

    async def run(self) -> None:
        examined: set[str] = set()
        due = 0.0
        while True:
            dead = {
                paths.name: paths for paths in groups_under(self._settings.root) if _is_dead(paths)
            }
            for name in self._files.keys() - dead.keys():
                self._files.pop(name).close()
            examined &= dead.keys()
            if not self._files:
                self._told.clear()
            if dead.keys() - examined or (self._files and clock() >= due):
                try:
                    await self._report(list(dead.values()))
                except OSError as error:  # it is tried again when that is due
                    self._failure_log.failed(error)
                examined, due = set(dead), clock() + self._settings.sweep_interval
            await asyncio.sleep(LOOK_INTERVAL)

    async def _report(self, dead: Sequence[GroupPaths]) -> None:
        here = {"fieldSelector": f"spec.nodeName={self._node}", "resourceVersion": "0"}
        pods = (await persist(lambda: self._api.list_pods(**here), self._failure_log)).items
        violations = []
        for paths in filter(_is_dead, dead):
            left = what_is_left(read_status(paths), pods, self._settings)
            violations += left.violations
            file = self._files.pop(paths.name, None) or files.LiveFile(paths.unattended)
            if left.violations:
                self._files[paths.name] = file
                with contextlib.suppress(FileNotFoundError):  # the group has just been removed
                    file.write(msgspec.json.encode(left))
            else:
                file.close()
        self._told &= {(each.pod_uid, each.kind) for each in violations}
        for each in violations:
            pod = Metadata(each.pod or "", each.namespace or "", each.pod_uid or "")
            reason = event_reason(violation_code(each.kind))
            if (pod.uid, each.kind) not in self._told and self._events.post(pod, reason, str(each)):
                self._told.add((pod.uid, each.kind))


def _is_dead(paths: GroupPaths) -> bool:
    return not is_locked(paths) and not files.is_listening(paths.control_socket)
