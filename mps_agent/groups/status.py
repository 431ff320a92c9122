"""`status.json`: what a supervisor publishes, and how everyone else reads it.

Fields are only ever added, each with a default, so that old and new versions read each
other's files.
"""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from mps_agent.groups.paths import GroupPaths
from mps_agent.limits import Limits
from mps_agent.system.files import read_live
from mps_agent.text import duration

VERSION = 1
MAX_BYTES = 1 << 20
HEARTBEAT_INTERVAL = 2.0
STALE_AFTER = 10.0

Timestamp = Annotated[datetime, Meta(tz=True)]


class State(StrEnum):
    STARTING = "starting"
    READY = "ready"
    DEGRADED = "degraded"
    DOWN = "down"
    STOPPING = "stopping"
    STOPPED = "stopped"
    UNSUPERVISED = "unsupervised"


class GpuStatus(Struct, frozen=True):
    uuid: str | None = None
    name: str | None = None
    memory_mib: int | None = None
    driver_version: str | None = None


class ServerStatus(Struct, frozen=True):
    pid: int
    state: str  # NVIDIA's INITIALIZING, ACTIVE or FAULT; ORPHANED once its daemon is gone
    uid: int | None = None
    memory_mib: int | None = None
    limits: Limits | None = None


class ClientStatus(Struct, frozen=True):
    pid: int
    memory_mib: int | None = None


class TenantStatus(Struct, frozen=True):
    namespace: str
    name: str
    uid: str = ""
    mps: bool = False  # False: it shares the GPU, but never asked for MPS
    share: Limits = Limits()


class GroupStatus(Struct, frozen=True, kw_only=True):
    version: int = VERSION
    name: str
    state: State
    reason: str = ""
    updated_at: Timestamp | None = None
    agent_version: str | None = None
    simulated: bool = False
    gpu: GpuStatus = GpuStatus()
    daemon_pid: int | None = None
    multi_user: bool = False
    restarts: int = 0
    restart_causes: dict[str, int] = {}
    limits: Limits = Limits()  # in force: read back from the daemon
    wanted_limits: Limits = Limits()
    servers: list[ServerStatus] = []
    clients: list[ClientStatus] = []
    waiting_clients: list[int] = []  # held up by another uid's server
    tenants: list[TenantStatus] = []
    tenants_known: bool | None = None  # None where limits do not follow tenants
    node: str | None = None  # these two only in `status --cluster`
    reservation: str | None = None


class _Versioned(Struct):
    version: int


def age(updated_at: datetime | None) -> float:
    return (datetime.now(UTC) - updated_at).total_seconds() if updated_at else float("inf")


def read_status(paths: GroupPaths) -> GroupStatus:
    """Never fails and never waits: a bad file spoils only its own group's row."""

    def unknown(reason: str) -> GroupStatus:
        return GroupStatus(name=paths.name, state=State.UNSUPERVISED, reason=reason)

    try:
        data, alive = read_live(paths.status, MAX_BYTES)
        version = msgspec.json.decode(data, type=_Versioned).version
        if version != VERSION:
            return unknown(f"status.json has format {version}; read it with a newer mps-agent")
        status = replace(msgspec.json.decode(data, type=GroupStatus), name=paths.name)
    except FileNotFoundError:
        return unknown("no agent has published a status")
    except OSError as error:
        return unknown(f"cannot read status.json: {error.strerror}")
    except (ValueError, RecursionError) as error:
        return unknown(f"status.json is corrupt: {error}")

    seconds = age(status.updated_at)
    if alive and seconds <= STALE_AFTER:
        return status
    cause = "the agent's heartbeat is stale" if alive else "no agent holds this group"
    last = f"; it was {status.state} {duration(seconds)} ago" if status.updated_at else ""
    return replace(status, state=State.UNSUPERVISED, reason=cause + last)
