"""`status.json`: what a supervisor publishes, and how everyone else reads it.

Fields are only ever added, each with a default, so that old and new versions read each
other's files.
"""

from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from mps_agent.groups.paths import GroupPaths, groups_under
from mps_agent.limits import Limits
from mps_agent.system.files import read_live
from mps_agent.text import duration

VERSION = 1
MAX_BYTES = 1 << 20
HEARTBEAT_INTERVAL = 2.0
STALE_AFTER = 10.0

Timestamp = Annotated[datetime, Meta(tz=True)]


class Offence(StrEnum):
    OVER_SHARE = "over_share"
    OUTSIDE_MPS = "outside_mps"
    SHORT_SHARE = "short_share"
    OVERSUBSCRIBED = "oversubscribed"
    CLIENT_CAP = "client_cap"
    FOREIGN_SERVER = "foreign_server"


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
    """A process on the GPU. None is unknown."""

    pid: int
    memory_mib: int | None = None
    sm_percent: int | None = None
    user: str | None = None
    command: str | None = None
    namespace: str | None = None
    pod: str | None = None
    container: str | None = None


class ContainerUse(Struct, frozen=True):
    name: str
    memory_mib: int | None = None
    sm_percent: int | None = None


class TenantStatus(Struct, frozen=True):
    namespace: str
    name: str
    uid: str = ""
    mps: bool = False  # False: it shares the GPU, but never asked for MPS
    share: Limits = Limits()
    container: str | None = None  # where the share is one container's, not the pod's
    memory_mib: int | None = None  # in use
    sm_percent: int | None = None
    containers: list[ContainerUse] = []
    driver_limit_mib: int | None = None  # read back from the driver
    must_restart: bool = False  # it was hit by a FAULT


class Violation(Struct, frozen=True):
    kind: str
    message: str
    namespace: str | None = None
    pod: str | None = None
    pod_uid: str | None = None
    pids: list[int] = []
    action: str | None = None  # what enforcement did about it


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
    source: str | None = None  # the command that supervises it
    probe_seconds: float | None = None
    multi_user: bool = False
    restarts: int = 0
    restart_causes: dict[str, int] = {}
    limits: Limits = Limits()  # in force: read back from the daemon
    wanted_limits: Limits = Limits()
    configured_limits: Limits | None = None  # only while `mps-agent limits` overrides them
    client_priority: str | None = None
    draining: bool = False  # a restart or stop is waiting for the clients
    pending: str | None = None  # a change of configuration that is waiting for them
    servers: list[ServerStatus] = []
    clients: list[ClientStatus] = []
    other_processes: list[ClientStatus] = []  # on the GPU, but not through MPS
    usage_known: bool = False  # whether NVML answered
    violations: list[Violation] = []
    waiting_clients: list[int] = []  # held up by another uid's server
    tenants: list[TenantStatus] = []
    tenants_known: bool | None = None  # None where limits do not follow tenants
    node: str | None = None  # these two only in `status --cluster`
    reservation: str | None = None


class _Versioned(Struct):
    version: int


def driver_major(version: str | None) -> int | None:
    major = (version or "").partition(".")[0]
    return int(major) if major.isdecimal() and len(major) < 9 else None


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


def read_all(root: Path) -> list[GroupStatus]:
    return [read_status(paths) for paths in groups_under(root)]
