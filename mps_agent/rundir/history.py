"""Reads and writes the groups' histories.

They are kept beside the groups' directories, because a reservation's directory goes with its last
pod, which is just when someone asks what happened to that pod.
"""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from mps_agent.linux import files
from mps_agent.linux.files import BadFile
from mps_agent.model.events import MAX_BYTES, Event, History
from mps_agent.model.paths import GroupPaths, histories, is_group_name

MAX_REMOVED_GROUPS = 64


def read_history(paths: GroupPaths) -> History:
    """Read one group's history. Raises BadFile, or the OSError of a shortage."""
    return files.read_if_there(paths.history, History, 2 * MAX_BYTES) or History()


def read_events(groups: Iterable[GroupPaths]) -> tuple[list[Event], list[str]]:
    """Return the groups' events, and a message for each history that cannot be read."""
    found = []
    problems = []
    for paths in groups:
        try:
            found += read_history(paths).events
        except BadFile as error:
            problems.append(str(error))
    return found, problems


def groups_with_history(root: Path) -> list[GroupPaths]:
    """List the groups that have had an event, also those whose directory has been removed."""
    names = sorted(path.stem for path in histories(root).glob("*.json"))
    return [GroupPaths(root, name) for name in names if is_group_name(name)]


def write_history(paths: GroupPaths, history: History) -> None:
    """Replace one group's history. Raises OSError."""
    if not paths.history.exists():
        directory = paths.history.parent
        directory.mkdir(0o755, exist_ok=True)
        if directory.is_symlink() or directory.stat().st_uid != os.geteuid():
            raise PermissionError(0, f"{directory} is a symlink, or another user's")
        with contextlib.suppress(FileNotFoundError):  # another agent is doing the same
            _forget_oldest_removed_groups(paths.root)
    files.replace(paths.history, msgspec.json.encode(history))


def _forget_oldest_removed_groups(root: Path) -> None:
    removed = [paths.history for paths in groups_with_history(root) if not paths.directory.exists()]
    removed.sort(key=lambda path: path.lstat().st_mtime, reverse=True)
    for path in removed[MAX_REMOVED_GROUPS:]:
        files.remove(path)


def move_history(old: GroupPaths, new: GroupPaths) -> None:
    """Let a history follow its group to a new name, and keep that name's past. Raises OSError."""
    if not old.history.exists():
        return
    if new.history.exists():
        try:
            write_history(old, read_history(new).joined(read_history(old)))
        except BadFile:
            files.set_aside(new.history)
    old.history.replace(new.history)
