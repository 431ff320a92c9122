"""The commands that only read what supervisors publish."""

import sys
from typing import Annotated

import msgspec
from typer import Argument, Exit

from mps_agent.cli.options import Json, Root, existing_group
from mps_agent.groups.paths import DEFAULT_ROOT, groups_under
from mps_agent.groups.status import VERSION, State, read_status


def status(
    group: Annotated[str | None, Argument(metavar="[GROUP]", help="Only this group.")] = None,
    json: Json = False,
    root: Root = DEFAULT_ROOT,
) -> None:
    """Show each group's state, limits and clients.

    Exits 0 only if every listed group is ready. It never touches a daemon, so it works while
    daemon or agent is hung or dead.

    \b
    Examples:
      mps-agent status
      mps-agent status gpu0 --json
    """
    paths = groups_under(root) if group is None else [existing_group(root, group)]
    groups = [read_status(each) for each in paths]
    if json:
        print(
            msgspec.json.format(
                msgspec.json.encode({"version": VERSION, "groups": groups})
            ).decode()
        )
    elif groups:
        from mps_agent.cli import tables

        tables.show(tables.overview(groups))
    else:
        print(f"No groups in {root}. Start `mps-agent run`, or check --root.", file=sys.stderr)
    raise Exit(0 if groups and all(each.state is State.READY for each in groups) else 1)
