"""Writes a command's complaints to standard error, so that the journal knows their priority."""

import contextlib
import os
import sys

from mps_agent.model.text import plain

# The journal takes these off a line, and files it under that priority.
_PRIORITIES = {"WARNING": "<4>", "ERROR": "<3>", "CRITICAL": "<2>"}


def tell(message: object, level: str = "WARNING") -> None:
    line = plain(f"mps-agent: {message}", 4000)
    print(priority_prefix(level) + line, file=sys.stderr, flush=True)


def priority_prefix(level: str) -> str:
    """Return what a line of this level begins with, which is nothing outside the journal."""
    return _PRIORITIES.get(level, "") if _goes_to_the_journal() else ""


def _goes_to_the_journal() -> bool:
    """systemd names the stream that it has given us, which a parent may have redirected since."""
    with contextlib.suppress(OSError):
        stream = os.fstat(2)
        return os.getenv("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"
    return False
