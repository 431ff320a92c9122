"""The gate holds a tenant until a live daemon's ceiling covers its share.

It reads `pipe/ceiling.json`, since the kubelet makes a missing mount source, empty, and so a
mounted directory proves nothing. Reservations run for months, so fields are only ever added.
"""

from pathlib import Path

from msgspec import Struct

from mps_agent.linux import files
from mps_agent.linux.files import BadFile, is_listening, read_document, socket_inode
from mps_agent.model.codes import Code
from mps_agent.model.gpu import no_memory_limits
from mps_agent.model.limits import Limits, lowest
from mps_agent.model.paths import CEILING_FILE, GroupPaths
from mps_agent.model.status import STALE_AFTER, GateState, GroupStatus, Timestamp
from mps_agent.model.text import sentences
from mps_agent.rundir.status import heartbeat_age


class Ceiling(Struct, frozen=True):
    """`ceiling.json`, which is all that a tenant may know about its group."""

    version: int = 1
    updated_at: Timestamp | None = None
    updated_monotonic: float | None = None
    open: bool = False  # a daemon answers, and is not on its way out
    awaits_tenants: bool = False  # the ceiling has yet to follow the tenants' shares
    state: str = ""
    reason: str = ""
    gpu_memory_mib: int | None = None
    limits: Limits = Limits()  # in force
    has_memory_limits: bool = True
    gpu_uuid: str | None = None
    busy_uid: int | None = None  # the only one that is served just now
    # For `doctor` in a client's container:
    driver_version: str | None = None
    shm: str | None = None  # the servers' /dev/shm, by `inode_of`

    @classmethod
    def of(cls, status: GroupStatus, gate: GateState, shm: str | None) -> "Ceiling":
        one_uid = status.clients and status.servers and not status.multi_user
        return cls(
            updated_at=status.updated_at,
            updated_monotonic=status.updated_monotonic,
            open=gate is not GateState.CLOSED,
            awaits_tenants=gate is GateState.AWAITING_TENANTS,
            state="draining" if status.draining else status.state,
            reason=status.reason,
            gpu_memory_mib=status.gpu.memory_mib,
            limits=status.limits,
            has_memory_limits=status.has_memory_limits,
            gpu_uuid=status.gpu.uuid,
            driver_version=status.gpu.driver_version,
            busy_uid=status.servers[0].uid if one_uid else None,
            shm=shm,
        )


def read_ceiling(pipe: Path) -> Ceiling:
    """Read the file. It reads as closed, with the reason, unless agent and daemon live."""
    try:
        ceiling, alive = read_document(pipe / CEILING_FILE, Ceiling, 1 << 16)
    except FileNotFoundError:
        return Ceiling(reason="the group's agent has not started yet")
    except (OSError, BadFile) as error:
        return Ceiling(reason=str(error))
    if not alive:
        return Ceiling(reason="the group's agent is not running")
    if heartbeat_age(ceiling.updated_at, ceiling.updated_monotonic) > STALE_AFTER:
        return Ceiling(reason="the heartbeat of the group's agent is stale")
    if not ceiling.open:
        return Ceiling(reason=": ".join(filter(None, [f"MPS is {ceiling.state}", ceiling.reason])))
    if not socket_inode(pipe / "control"):
        return Ceiling(reason="the daemon's control socket is missing")
    if not is_listening(pipe / "control"):  # its agent may not have noticed yet
        return Ceiling(reason="no daemon listens on its socket")
    return ceiling


def gate_blocker(
    pipe: Path,
    share: Limits,
    for_tenant: bool = True,
    gpu_uuid: str | None = None,
    uid: int | None = None,
) -> str | None:
    """Say why a client that started now would not get exactly its share, or return None.

    `gpu_uuid` is the GPU that the client was given, where the group's could be another. `uid` is
    the client's user, where that is known.
    """
    ceiling = read_ceiling(pipe)
    if not ceiling.open:
        return ceiling.reason
    if gpu_uuid and ceiling.gpu_uuid not in (None, gpu_uuid):
        return (
            f"this pod has {gpu_uuid}, but its group is now on {ceiling.gpu_uuid}. Delete the pod."
        )
    if share.memory_mib and not ceiling.has_memory_limits:
        return sentences(
            no_memory_limits(ceiling.driver_version).message, Code.NO_MEMORY_LIMITS.cure
        )
    if for_tenant and ceiling.awaits_tenants:
        return "the agent has not set the ceiling for this pod yet"
    if not ceiling.limits.covers(lowest([share, Limits(ceiling.gpu_memory_mib)])):
        return f"the ceiling ({ceiling.limits}) does not cover this share ({share})"
    if uid is not None and ceiling.busy_uid not in (None, uid):
        return (
            f"uid {uid} waits for the clients of uid {ceiling.busy_uid} to leave, since this "
            "daemon serves one user at a time. Driver 555 and later serve several."
        )
    return None


def link_to_daemon(paths: GroupPaths, uuid: str, pid: int) -> None:
    """Let containers start for as long as this daemon lives. Raises OSError.

    The kubelet runs a pod's gate once, but the runtime resolves mounts at every start. So tenants
    mount `GROUP/live-daemon-on-UUID`, which leads to `/proc/DAEMON/cwd/pipe.link` and from there to
    `pipe/`. It dangles as soon as the daemon is dead, even if no agent is left.

    The daemon works in the group's directory, so another process with its pid has no `pipe.link`.
    That second link is absolute, which leads back out of the daemon's mount namespace: runc cannot
    mount from another one.
    """
    files.point(paths.pipe_link, str(paths.pipe))
    files.point(paths.daemon_link(uuid), f"/proc/{pid}/cwd/{paths.pipe_link.name}")
