"""Reads what a group's directory says of the group, without any help from its agent."""

import contextlib
import math
import os
import re
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from mps_agent.linux.clock import node_monotonic
from mps_agent.linux.files import BadFile, read_document
from mps_agent.model.codes import Code, Reason
from mps_agent.model.errors import UsageError
from mps_agent.model.gpu import Binding, Gpu, GroupSettings, Setup, is_mig_uuid
from mps_agent.model.limits import Limits
from mps_agent.model.paths import GroupPaths, compute_mode_record, is_group_name
from mps_agent.model.status import STALE_AFTER, UNATTENDED_KINDS, GroupStatus, State, Unattended
from mps_agent.model.text import duration
from mps_agent.service.logs import log

MAX_BYTES = 1 << 20
MAX_BINDING_BYTES = 1 << 14


def groups_under(root: Path) -> list[GroupPaths]:
    """List the root's groups, with gpu2 before gpu10."""
    try:
        with os.scandir(root) as entries:
            names = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise UsageError(f"cannot read {root}: {error.strerror}", "Check --root.") from error
    names.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    groups = [GroupPaths(root, name) for name in names if is_group_name(name)]
    return [g for g in groups if any(map(os.path.lexists, (g.pipe, g.status, g.unattended)))]


def read_status(paths: GroupPaths) -> GroupStatus:
    """Read one group's status. It never fails or waits: a bad file spoils only its own row."""
    status = _read_agents_status(paths)
    if status.reason_code != Code.NO_AGENT:
        return status
    with contextlib.suppress(BadFile, OSError):
        found, alive = read_document(paths.unattended, Unattended, MAX_BYTES)
        if alive:
            status = status.because(status.state, found.reason) if found.reason else status
            return replace(status, tenants=found.tenants, violations=found.violations)
    # The last agent's word that its pods have no daemon may be long out of date.
    old = [each for each in status.violations if each.kind not in UNATTENDED_KINDS]
    return replace(status, violations=old)


def _read_agents_status(paths: GroupPaths) -> GroupStatus:
    def unknown(reason: Reason) -> GroupStatus:
        nothing = GroupStatus(name=paths.name, state=State.UNSUPERVISED)
        return nothing.because(State.UNSUPERVISED, reason)

    try:
        status, alive = read_document(paths.status, GroupStatus, MAX_BYTES)
    except FileNotFoundError:
        return unknown(Code.NO_AGENT.reason("no agent has published a status"))
    except OSError as error:
        return unknown(
            Code.STATUS_UNREADABLE.reason(f"cannot read {paths.status}: {error.strerror}")
        )
    except BadFile as error:
        return unknown(Code.STATUS_UNREADABLE.reason(str(error)))

    status = replace(status, name=paths.name)
    if not alive:  # it may be from before a reboot, which restarted the monotonic clock
        status = replace(status, updated_monotonic=None)
    seconds = heartbeat_age(status.updated_at, status.updated_monotonic)
    if alive and seconds <= STALE_AFTER:
        return status
    last = f"; it was {status.state} {duration(seconds)} ago" if status.updated_at else ""
    if alive:
        return status.because(State.UNSUPERVISED, Code.AGENT_HUNG.reason(last))
    return status.because(
        State.UNSUPERVISED, Code.NO_AGENT.reason(f"no agent holds this group{last}")
    )


def read_all(root: Path) -> list[GroupStatus]:
    return [read_status(paths) for paths in groups_under(root)]


def heartbeat_age(updated_at: datetime | None, updated_monotonic: float | None) -> float:
    """Return the seconds since a live agent wrote a file. Older agents give only the wall clock."""
    if updated_monotonic is not None:
        return abs(node_monotonic() - updated_monotonic)
    return abs(wall_clock_age(updated_at))


def wall_clock_age(then: datetime | None) -> float:
    return (datetime.now(UTC) - then).total_seconds() if then else math.inf


def read_binding(paths: GroupPaths) -> Binding | None:
    """Return the GPU that a directory is for. Older agents say so only in their status."""
    try:
        with contextlib.suppress(FileNotFoundError):
            return read_document(paths.binding, Binding, MAX_BINDING_BYTES)[0]
    except BadFile as error:
        log.warning("%s; going by status.json", error)
    status = read_status(paths)
    if not status.gpu.uuid:
        return None
    numbered = re.fullmatch(r"gpu([0-9]{1,4})", paths.name)
    index = int(numbered[1]) if numbered else None
    return Binding(uuid=status.gpu.uuid, index=index, simulated=status.simulated)


def recorded_numbers(root: Path, simulated: bool) -> dict[str, int]:
    """Return the number of each card of this kind that has a group, by UUID."""
    numbers = {}
    for binding in filter(None, map(read_binding, groups_under(root))):
        card = binding.setup.gpu.card_uuid if binding.setup else binding.uuid
        if binding.index is not None and binding.simulated == simulated and not is_mig_uuid(card):
            numbers[card] = binding.index
    return numbers


def setup_from_status(paths: GroupPaths, status: GroupStatus, binding: Binding) -> Setup | None:
    """Work out the setup of a group whose `gpu.json` has none, as an older agent's does not."""
    said = status.gpu
    gpu = Gpu(
        index=binding.index or 0,
        uuid=binding.uuid,
        name=said.name or "unnamed",
        memory_mib=said.memory_mib or 0,
        driver_version=said.driver_version,
        compute_capability=None,
        simulated=binding.simulated,
        minor=said.minor,
        headroom_mib=said.headroom_mib,
        sms=said.sms,
    )
    # With tenants, the wanted limits are the ceiling, which is no setting.
    wanted = status.wanted_limits if status.tenants_known is None else Limits()
    settings = GroupSettings(
        client_priority=status.client_priority or "normal",
        start_server=bool(status.servers),
        multi_user=status.multi_user,
        compute_mode="exclusive" if compute_mode_record(paths.root, gpu.uuid).exists() else "keep",
    )
    with contextlib.suppress(ValueError):
        if said.uuid == binding.uuid:
            return Setup(gpu, status.configured_limits or wanted, settings)
    return None
