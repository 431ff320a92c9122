"""Finds what keeps a tenant's container from its daemon: in its spec, and as it runs.

Under the device plugin, a container's own variables and mounts win. Under DRA and KAI, ours do. The
spec does not show all: the runtime may ignore CDI, and a variable can come from the image or from
`envFrom`.
"""

import contextlib
import posixpath
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from msgspec import Struct

from mps_agent.inject import VISIBLE_DEVICES
from mps_agent.k8s.pod import Container
from mps_agent.linux import procfs
from mps_agent.linux.cgroups import placement_of
from mps_agent.model.codes import ViolationKind
from mps_agent.model.errors import UsageError, raise_if_shortage
from mps_agent.model.limits import MEMORY_VARIABLE, PIPE_VARIABLE, THREADS_VARIABLE, Limits
from mps_agent.model.paths import PIPE_MOUNTS, SHM_MOUNT
from mps_agent.model.status import Violation
from mps_agent.model.text import plain
from mps_agent.supervisor.desired import Tenant

LIMIT_VARIABLES = (MEMORY_VARIABLE, THREADS_VARIABLE)


def _own_variables(container: Container) -> dict[str, str]:
    """Return a container's variables. One that takes its value from elsewhere reads as empty."""
    return {variable.name: variable.value for variable in container.env}


def _mounts(container: Container, path: str) -> bool:
    own = (posixpath.normpath(f"/{m.mount_path.lstrip('/')}") for m in container.volume_mounts)
    return path in own


def has_own_shm(container: Container) -> bool:
    return _mounts(container, SHM_MOUNT)


def replaced_by_ours(container: Container, share: Limits, shares_shm: bool) -> tuple[str, ...]:
    """Name the container's own limits and /dev/shm that a CDI spec replaces."""
    own = _own_variables(container)
    variables = [name for name, ours in share.variables().items() if own.get(name, ours) != ours]
    return (*variables, *([SHM_MOUNT] if shares_shm and has_own_shm(container) else []))


def own_pipe(container: Container) -> UsageError | None:
    """Say what keeps a container of the device plugin from finding its daemon."""
    pipe = _own_variables(container).get(PIPE_VARIABLE, PIPE_MOUNTS[0])
    if posixpath.normpath(pipe) not in PIPE_MOUNTS:
        return UsageError(
            f"container {container.name} sets {PIPE_VARIABLE}, so it would find no daemon and run "
            "without limits",
            "Remove that variable.",
        )
    if _mounts(container, posixpath.normpath(pipe)):
        return UsageError(
            f"container {container.name} has a volume at {pipe}, so it would find no daemon and "
            "run without limits",
            "Remove that mount.",
        )
    return None


def overrides(container: Container, share: Limits, gpu_uuid: str) -> Iterator[UsageError]:
    """Yield the settings by which a container of the device plugin defeats its share."""
    if problem := own_pipe(container):
        yield problem
    own = _own_variables(container)
    if own.get(VISIBLE_DEVICES, gpu_uuid) != gpu_uuid:
        yield UsageError(
            f"container {container.name} sets {VISIBLE_DEVICES}, so it may get another GPU than "
            "the one that its daemon serves",
            "Remove that variable.",
        )
    for name in LIMIT_VARIABLES:
        if own.get(name) and not _is_within(name, own[name], share):
            yield UsageError(
                f"container {container.name} sets {name} to {plain(own[name], 40)}, which does not "
                f"keep it within its share of {share}",
                "Lower that variable, or remove it.",
            )


def _is_within(name: str, text: str, share: Limits) -> bool:
    try:
        given = {name: text}
        own = Limits.from_variables(given.get(MEMORY_VARIABLE), given.get(THREADS_VARIABLE))
    except UsageError:
        return False
    return share.covers(own.filled_from(share))


NO_CDI_CURE = "Turn CDI on in the runtime, as with containerd's enable_cdi, and delete the pod."


class Wiring(Struct, frozen=True):
    """What a container's first process has."""

    pipe_mounts: frozenset[str]  # where the group's pipe/ is
    own_pipe: str | None  # its variable, where that may be read

    @property
    def finds_the_daemon(self) -> bool:
        return posixpath.normpath(self.own_pipe or PIPE_MOUNTS[1]) in self.pipe_mounts


def container_id(tenant: Tenant) -> str | None:
    """Return the id of the running container that should have an MPS tenant's share."""
    named = (id for id, name in tenant.containers.items() if name == tenant.gpu_container)
    return next(named, None) if tenant.mps else None


def read_wiring(ids: Collection[str], group: str) -> dict[str, Wiring | None]:
    """Look at these containers. None is unknown. This can block, and raises OSError."""
    first: dict[str, procfs.Identity] = {}
    for pid in procfs.pids():
        at = placement_of(pid)
        if at and at.container_id and at.container_id in ids and (found := procfs.identify(pid)):
            rival = first.get(at.container_id, found)
            first[at.container_id] = min(rival, found, key=lambda each: (each.started, each.pid))
    return {id: _wiring_of(first[id].pid, group) if id in first else None for id in ids}


def _wiring_of(pid: int, group: str) -> Wiring | None:
    try:
        table, own = (Path(f"/proc/{each}/mountinfo").read_bytes() for each in (pid, "self"))
    except OSError as error:
        raise_if_shortage(error)
        return None
    if table in (own, b""):  # it has no mounts of its own, or is ending
        return None
    rows = (line.split() for line in table.decode(errors="replace").splitlines())
    mounts = frozenset(row[4] for row in rows if row[3].endswith(f"/{group}/pipe"))
    variable = None
    with contextlib.suppress(OSError):  # that takes CAP_SYS_PTRACE
        variable = procfs.variable_of(pid, PIPE_VARIABLE)
    return Wiring(mounts, variable)


def unwired(tenants: Collection[Tenant], seen: Mapping[str, Wiring | None]) -> Iterator[Violation]:
    for tenant in tenants:
        wiring = seen.get(container_id(tenant) or "")
        if wiring is None or wiring.finds_the_daemon:
            continue
        why, cure = "was started without its MPS pipe", NO_CDI_CURE
        if not tenant.claim:
            cure = "Delete the pod."
        if wiring.pipe_mounts:
            why = f"looks for its daemon in {plain(wiring.own_pipe or PIPE_MOUNTS[1], 80)}"
            cure = f"Remove {PIPE_VARIABLE} from its envFrom, its image or its command."
        message = f"{tenant}: container {tenant.gpu_container} {why}, so it has no limits"
        pod = tenant.namespace, tenant.name, tenant.uid
        yield Violation(ViolationKind.OUTSIDE_MPS.value, message, *pod, cure=cure)
