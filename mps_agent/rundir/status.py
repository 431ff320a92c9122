"""This module reads groups' `status.json`, without any help from their agents."""

import os
import re
from pathlib import Path

from msgspec.structs import replace

from mps_agent.linux.documents import BadFile, read_document
from mps_agent.model.errors import UsageError
from mps_agent.model.paths import GroupPaths, is_group_name
from mps_agent.model.reasons import Code, code_from_message
from mps_agent.model.status import STALE_AFTER, GroupStatus, State
from mps_agent.model.text import duration
from mps_agent.rundir.heartbeat import heartbeat_age

MAX_BYTES = 1 << 20


def groups_under(root: Path) -> list[GroupPaths]:
    """List the root's groups, with gpu2 before gpu10."""
    try:
        with os.scandir(root) as entries:
            names = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise UsageError(f"cannot read {root}: {error.strerror}. Check --root.") from error
    names.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    groups = [GroupPaths(root, name) for name in names if is_group_name(name)]
    return [g for g in groups if os.path.lexists(g.pipe) or os.path.lexists(g.status)]


def read_status(paths: GroupPaths) -> GroupStatus:
    """Read one group's status. It never fails or waits: a bad file spoils only its own row."""

    def unknown(code: Code, reason: str) -> GroupStatus:
        return GroupStatus(
            name=paths.name, state=State.UNSUPERVISED, reason=reason, reason_code=code
        )

    try:
        status, alive = read_document(paths.status, GroupStatus, MAX_BYTES)
    except FileNotFoundError:
        return unknown(Code.NO_AGENT, "no agent has published a status")
    except OSError as error:
        return unknown(Code.STATUS_UNREADABLE, f"cannot read {paths.status}: {error.strerror}")
    except BadFile as error:
        return unknown(Code.STATUS_UNREADABLE, str(error))

    code = status.reason_code or code_from_message(status.reason)
    status = replace(status, name=paths.name, reason_code=code)
    if not alive:  # it may be from before a reboot, which restarted the monotonic clock
        status = replace(status, updated_monotonic=None)
    seconds = heartbeat_age(status.updated_at, status.updated_monotonic)
    if alive and seconds <= STALE_AFTER:
        return status
    last = f"; it was {status.state} {duration(seconds)} ago" if status.updated_at else ""
    if alive:
        stale = f"the agent's heartbeat is stale{last}"
        return status.because(State.UNSUPERVISED, Code.AGENT_HUNG, stale)
    return status.because(State.UNSUPERVISED, Code.NO_AGENT, f"no agent holds this group{last}")


def read_all(root: Path) -> list[GroupStatus]:
    return [read_status(paths) for paths in groups_under(root)]
