"""This module reads whether a tenant's running container can reach its daemon.

A pod's spec does not show that. The runtime may ignore CDI, and a variable can come from the image
or from `envFrom`.
"""

import contextlib
import posixpath
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from msgspec import Struct

from mps_agent.linux import procfs
from mps_agent.linux.cgroups import placement_of
from mps_agent.model.errors import raise_if_shortage
from mps_agent.model.limits import PIPE_VARIABLE
from mps_agent.model.paths import PIPE_MOUNTS
from mps_agent.model.status import Violation, ViolationKind
from mps_agent.model.text import plain
from mps_agent.supervisor.desired import Tenant

NO_CDI_CURE = "Turn CDI on in the runtime, as with containerd's enable_cdi, and delete the pod."


class Wiring(Struct, frozen=True):
    """This is what a container's first process has."""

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
