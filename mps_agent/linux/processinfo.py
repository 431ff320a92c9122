"""Reads whose a process is. That can block, so it is called in a thread."""

import os
import time
from collections.abc import Mapping

import psutil
from msgspec import Struct

from mps_agent.linux import procfs
from mps_agent.linux.cgroups import Owner, Placement, cgroups_of, parse_owner, parse_placement
from mps_agent.linux.clock import clock
from mps_agent.linux.procfs import user_name
from mps_agent.model.errors import UsageError
from mps_agent.model.limits import BOOKING_VARIABLE, MEMORY_VARIABLE, Limits


class ProcessInfo(Struct, frozen=True):
    """What status shows of a process, and what accounting needs to place it."""

    identity: procfs.Identity
    started_at: float  # at the latest, on the monotonic clock
    name: str  # and never its arguments, which may hold secrets
    user: str
    session: int | None = None
    placement: Placement | None = None
    settled: bool = True  # False if it was so young that it may still exec, or join a cgroup
    share_mib: int | None = None  # the memory limit in the environment that it started with
    owner: Owner = Owner()
    booking: str | None = None  # the id in that environment
    # Itself and its ancestors, for a process that has cleared or overwritten its environment.
    lineage: tuple[int, ...] = ()


def _user(pid: int, by_name: bool) -> str:
    uid = procfs.uid_of(pid, real=True)
    if uid is None:
        raise psutil.NoSuchProcess(pid)
    return user_name(uid) if by_name else str(uid)


def _environment(process: psutil.Process) -> dict[str, str]:
    try:
        return process.environ()
    except psutil.Error:
        return {}


def _share_mib(env: Mapping[str, str]) -> int | None:
    try:
        return Limits.from_variables(env.get(MEMORY_VARIABLE), None).memory_mib
    except UsageError:
        return None


def _lineage(pid: int) -> tuple[int, ...]:
    found = [pid]
    while (parent := procfs.parent_of(found[-1])) and parent not in found:
        found.append(parent)
    return tuple(found)


def process_info(pid: int, known: ProcessInfo | None) -> ProcessInfo | None:
    """Read a process, or return `known` if that is still the same one."""
    identity = procfs.identify(pid)
    if identity is None:
        return None
    if known and known.identity == identity and known.settled:
        return known
    # The kernel rounds the start down to a tick, which could put it before an outage's end.
    latest_start = (identity.started + 1) / os.sysconf("SC_CLK_TCK")
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - latest_start
    cgroups = cgroups_of(pid)
    placement = parse_placement(cgroups)
    try:
        process = psutil.Process(pid)
        name = procfs.name_of(pid)  # psutil's is completed from the command line
        user = _user(pid, by_name=not placement)  # a pod's user names are not the host's
    except (psutil.Error, FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    session = procfs.session_of(pid)
    env = _environment(process)
    return ProcessInfo(
        identity,
        clock() - age,
        name,
        user,
        session,
        placement,
        age > 1,
        _share_mib(env),
        Owner() if placement else parse_owner(cgroups),
        env.get(BOOKING_VARIABLE),
        () if placement else _lineage(pid),
    )
