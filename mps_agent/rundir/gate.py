"""The gate reads `pipe/ceiling.json` to learn whether a tenant may start.

The kubelet makes a missing mount source, empty, so a mounted directory proves nothing.
Reservations run for months, so fields are only ever added.
"""

from pathlib import Path

import msgspec
from msgspec import Struct

from mps_agent.linux.files import read_live, socket_inode
from mps_agent.model.limits import Limits, lowest
from mps_agent.model.paths import CEILING_FILE
from mps_agent.model.status import STALE_AFTER, GroupStatus, Timestamp
from mps_agent.rundir.status import age


class Ceiling(Struct, frozen=True):
    """This is `ceiling.json`, which is all that a tenant may know about its group."""

    version: int = 1
    updated_at: Timestamp | None = None
    open: bool = False  # a daemon answers, and is not on its way out
    state: str = ""
    reason: str = ""
    gpu_memory_mib: int | None = None
    limits: Limits = Limits()  # in force
    # For `doctor` in a client's container:
    driver_version: str | None = None
    busy_uid: int | None = None  # the only one that is served just now
    shm: str | None = None  # the servers' /dev/shm, by `inode_of`

    @classmethod
    def of(cls, status: GroupStatus, is_open: bool, shm: str | None) -> "Ceiling":
        one_uid = status.clients and status.servers and not status.multi_user
        return cls(
            updated_at=status.updated_at,
            open=is_open,
            state="draining" if status.draining else status.state,
            reason=status.reason,
            gpu_memory_mib=status.gpu.memory_mib,
            limits=status.limits,
            driver_version=status.gpu.driver_version,
            busy_uid=status.servers[0].uid if one_uid else None,
            shm=shm,
        )


def read_ceiling(pipe: Path) -> Ceiling:
    """Read the file. It reads as closed, with the reason, unless agent and daemon live."""
    try:
        data, alive = read_live(pipe / CEILING_FILE, 1 << 16)
        ceiling = msgspec.json.decode(data, type=Ceiling)
    except FileNotFoundError:
        return Ceiling(reason="the group's agent has not started yet")
    except (OSError, ValueError) as error:
        return Ceiling(reason=f"cannot read {pipe / CEILING_FILE}: {error}")
    if not alive:
        return Ceiling(reason="the group's agent is not running")
    if age(ceiling.updated_at) > STALE_AFTER:
        return Ceiling(reason="the heartbeat of the group's agent is stale")
    if not ceiling.open:
        return Ceiling(reason=f"MPS is {ceiling.state}: {ceiling.reason}".removesuffix(": "))
    if not socket_inode(pipe / "control"):
        return Ceiling(reason="the daemon's control socket is missing")
    return ceiling


def gate_blocker(pipe: Path, share: Limits) -> str | None:
    """Say why a client that started now would not get exactly its share, or return None."""
    ceiling = read_ceiling(pipe)
    if not ceiling.open:
        return ceiling.reason
    if not ceiling.limits.covers(lowest([share, Limits(ceiling.gpu_memory_mib)])):
        return f"the ceiling ({ceiling.limits}) does not cover this share ({share})"
    return None
