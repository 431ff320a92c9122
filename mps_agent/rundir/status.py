"""Reads the `status.json` of groups, without any help from their agents."""

import os
import re
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from mps_agent.linux.files import read_live
from mps_agent.model.errors import UsageError
from mps_agent.model.paths import GroupPaths, is_group_name
from mps_agent.model.status import STALE_AFTER, VERSION, GroupStatus, State
from mps_agent.model.text import duration

MAX_BYTES = 1 << 20


class _Versioned(Struct):
    version: int


def groups_under(root: Path) -> list[GroupPaths]:
    """The root's groups, with gpu2 before gpu10."""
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
