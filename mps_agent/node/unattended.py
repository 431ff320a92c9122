"""The node service speaks for a group that has lost both its agent and its daemon.

It tells the group's pods through Events, and everyone else through `unattended.json`, which counts
only while the node service holds it. This covers the device plugin's and DRA's groups too.
"""

import contextlib
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from mps_agent.k8s.pod import Metadata, Pod
from mps_agent.k8s.pod_events import PodEvents
from mps_agent.k8s.watch import PodWatch
from mps_agent.linux import files
from mps_agent.model.codes import Code, ViolationKind
from mps_agent.model.events import event_reason, violation_code
from mps_agent.model.paths import GroupPaths, is_group_name
from mps_agent.model.settings import NodeSettings
from mps_agent.model.status import GroupStatus, TenantStatus, Unattended, Violation
from mps_agent.rundir.lock import is_locked
from mps_agent.rundir.status import groups_under, read_status
from mps_agent.sources.kai.warden import KaiGroup, Warden, kai_groups
from mps_agent.supervisor.violations import without_daemon

LOOK_INTERVAL = 2.0


def what_is_left(
    last: GroupStatus, pods: Mapping[str, Pod], group: KaiGroup | None, refusals: Mapping[str, str]
) -> Unattended:
    """Return those of the node's pods that a dead group still has, and their violations."""
    staying = {uid for uid, pod in pods.items() if not (pod.finished or pod.deleted)}
    tenants = {(each.uid, each.container): each for each in last.tenants if each.uid in staying}
    if group:
        for meta in (pod.metadata for pod in group.mps_pods):
            stamped = TenantStatus(meta.namespace, meta.name, meta.uid, mps=True)
            tenants.setdefault((meta.uid, None), stamped)
    # Nobody measures their use now.
    unmeasured = [
        replace(each, memory_mib=None, sm_percent=None, containers=[], mps_observed=False)
        for each in tenants.values()
    ]
    if not (group and (stranded := group.stranded)):
        return Unattended(tenants=unmeasured, violations=list(without_daemon(unmeasured)))
    reason = Code.RESERVATION_LOST.reason(stranded[0][1])
    for pod, fate in stranded:
        if refusal := refusals.get(pod.metadata.uid):
            reason = Code.EVICTION_REFUSED.reason(fate, pod, refusal)
    violations = [_without_reservation(pod, fate) for pod, fate in stranded]
    return Unattended(tenants=unmeasured, violations=violations, reason=reason)


def _without_reservation(pod: Pod, fate: str) -> Violation:
    message = (
        f"the reservation of {pod} {fate}, so the pod has no MPS daemon: its containers can never "
        "start again, and a new process in a running one has no limits"
    )
    who = pod.metadata.namespace, pod.metadata.name, pod.metadata.uid
    cure = "Delete the pod, unless mps-agent evicts it."
    return Violation(ViolationKind.NO_RESERVATION.value, message, *who, cure=cure)


class UnattendedGroups:
    def __init__(
        self, watch: PodWatch, events: PodEvents, warden: Warden, settings: NodeSettings
    ) -> None:
        self._watch = watch
        self._events = events
        self._warden = warden
        self._settings = settings
        self._files: dict[str, files.LiveFile] = {}  # by group
        self._told: set[tuple[str | None, str]] = set()  # each pod's UID, with the violation's kind

    async def report(self) -> None:
        root, pods = self._settings.root, self._watch.pods
        of_kai = kai_groups(pods.values(), self._settings)
        # A reboot has removed the directories, but not the pods.
        names = {name for name, group in of_kai.items() if group.mps_pods and is_group_name(name)}
        names.update(paths.name for paths in groups_under(root))
        left = {}
        for paths in filter(_is_dead, (GroupPaths(root, name) for name in names)):
            group = of_kai.get(paths.name)
            found = what_is_left(read_status(paths), pods, group, self._warden.refusals)
            if found.violations:
                left[paths.name] = found
        self._tell([violation for each in left.values() for violation in each.violations])
        for name in self._files.keys() - left.keys():
            self._files.pop(name).close()
        for name, each in left.items():
            paths = GroupPaths(root, name)
            file = self._files.setdefault(name, files.LiveFile(paths.unattended))
            paths.directory.mkdir(0o755, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):  # the group has just been removed
                file.write(msgspec.json.encode(each))

    def _tell(self, violations: list[Violation]) -> None:
        self._told &= {(each.pod_uid, each.kind) for each in violations}
        for each in violations:
            pod = Metadata(each.pod or "", each.namespace or "", each.pod_uid or "")
            reason = event_reason(violation_code(each.kind))
            if (pod.uid, each.kind) not in self._told and self._events.post(pod, reason, str(each)):
                self._told.add((pod.uid, each.kind))


def _is_dead(paths: GroupPaths) -> bool:
    return not is_locked(paths) and not files.is_listening(paths.control_socket)
