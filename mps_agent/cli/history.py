"""These commands show what has happened: the groups' events, and a daemon's log."""

import sys
import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
from typer import Exit, Option

from mps_agent.cli.options import (
    AnyGroup,
    Group,
    Json,
    existing_group,
    with_settings,
)
from mps_agent.model import parsing
from mps_agent.model.events import Event
from mps_agent.model.paths import GroupPaths
from mps_agent.model.settings import ClusterSettings
from mps_agent.model.text import plain
from mps_agent.service.stderr import tell

if TYPE_CHECKING:
    from mps_agent.mps.log import Transcript
    from mps_agent.tools.cluster.history import RemoteTranscript

# The events that could be read, and a message for each place that could not.
Reader = Callable[[], tuple[list[Event], list[str]]]


@with_settings
def events(
    settings: ClusterSettings,
    group: AnyGroup = None,
    json: Json = False,
    follow: Annotated[bool, Option("--follow", "-f", help="Keep printing new events.")] = False,
    since: Annotated[
        str | None, Option(metavar="AGE", help="Show only newer events, as in 90s, 30m, 2h or 7d.")
    ] = None,
) -> None:
    """Show what has happened to the groups, oldest first.

    The history outlasts agents and removed groups, until the node reboots. With --json, each
    line is one object. Exits 1 if a part of it cannot be read.

    \b
    Examples:
      mps-agent events --since 2h
      mps-agent events gpu0 --follow --json
      kubectl mps events team-a/trainer-0
    """
    age = None if since is None else parsing.age(since)
    began = 0 if age is None else datetime.now(UTC).timestamp() - age
    read: Reader
    if settings.cluster:
        from mps_agent.tools.cluster.history import EventReader

        read = EventReader(settings, group, began).read
    else:
        read = _local_reader(settings.root, group)
    shown: set[bytes] = set()
    said: list[str] = []
    while True:
        found, problems = read()
        for problem in problems:
            if problem not in said:
                tell(problem)
        said = problems
        found = sorted((e for e in found if e.time.timestamp() >= began), key=lambda e: e.time)
        lines = {msgspec.json.encode(event): event for event in found}
        for line, event in lines.items():
            if line not in shown:
                print(line.decode() if json else event_line(event), flush=True)
        # What a silent place has said before must not be shown again when it is back.
        shown = shown | lines.keys() if problems else set(lines)
        if not follow:
            if not (found or problems or json):
                print("No events.", file=sys.stderr)
            raise Exit(1 if problems else 0)
        time.sleep(2 if settings.cluster else 0.25)


def event_line(event: Event) -> str:
    """Put an event in one line for people. Its time is in UTC, as the log's."""
    where = "/".join(filter(None, [event.node, event.group]))
    when = event.time.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return plain(f"{when}  {where}  {event.code}  {event.text}", 4000)


def _local_reader(root: Path, group: str | None) -> Reader:
    from mps_agent.rundir.history import groups_with_history, read_events

    only = None if group is None else GroupPaths(root, group)
    if only and not only.history.exists():
        only = existing_group(root, only.name)

    def read() -> tuple[list[Event], list[str]]:
        return read_events([only] if only else groups_with_history(root))

    return read


@with_settings
def logs(
    settings: ClusterSettings,
    group: Group,
    follow: Annotated[bool, Option("--follow", "-f", help="Keep printing new lines.")] = False,
    lines: Annotated[
        int | None, Option("--lines", "-n", min=0, metavar="N", help="Show only the last N lines.")
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Keep the lines that probes cause.")] = False,
) -> None:
    """Show a group's MPS log, without probe noise.

    \b
    Examples:
      mps-agent logs gpu0 -f
      kubectl mps logs team-a/trainer-0
    """
    transcript = _transcript(settings, group, raw)
    found = transcript.history()
    found = found if lines is None else found[max(0, len(found) - lines) :]
    while True:
        print("".join(f"{plain(line, 4000)}\n" for line in found), end="", flush=True)
        if not follow:
            return
        time.sleep(2 if settings.cluster else 0.1)
        found = transcript.news()


def _transcript(
    settings: ClusterSettings, group: str, raw: bool
) -> "Transcript | RemoteTranscript":
    if settings.cluster:
        from mps_agent.tools.cluster.history import RemoteTranscript

        return RemoteTranscript(settings, group, raw)
    from mps_agent.mps.log import Transcript

    return Transcript(existing_group(settings.root, group), raw)
