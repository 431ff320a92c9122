"""This module reads the daemon's log from outside the agent, over rotations."""

import os
from pathlib import Path

from mps_agent.model.errors import AgentError
from mps_agent.model.paths import GroupPaths
from mps_agent.mps.log import MAX_BYTES, without_noise


class Transcript:
    """A transcript yields each line of a group's log once."""

    def __init__(self, paths: GroupPaths, raw: bool) -> None:
        self._paths = paths
        self._raw = raw
        self._seen: dict[Path, tuple[int, int]] = {}  # inode and offset

    def history(self) -> list[str]:
        return self._unread(self._paths.older_log) + self.news()

    def news(self) -> list[str]:
        return self._unread(self._paths.log)

    def _unread(self, path: Path) -> list[str]:
        try:
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                found = os.fstat(file.fileno())
                inode, offset = self._seen.get(path, (0, 0))
                offset = offset if inode == found.st_ino and offset <= found.st_size else 0
                offset = file.seek(max(offset, found.st_size - 16 * MAX_BYTES))
                data = file.read(found.st_size - offset)
        except FileNotFoundError:
            return []
        except OSError as error:
            raise AgentError(f"cannot read {path}: {error.strerror}.") from error
        whole = data[: data.rfind(b"\n") + 1]
        self._seen[path] = found.st_ino, offset + len(whole)
        text = whole.decode(errors="replace")
        return (text if self._raw else without_noise(text)).split("\n")[:-1]
