"""The commands that ask a supervisor to do something, through `agent.sock`."""

import sys
from typing import Annotated

from typer import Option

from mps_agent.cli.options import Group, Root, existing_group
from mps_agent.groups import admin
from mps_agent.groups.paths import DEFAULT_ROOT, GroupPaths
from mps_agent.text import plain


def restart(
    group: Group,
    force: Annotated[bool, Option("--force", help="Cut off the clients too.")] = False,
    root: Root = DEFAULT_ROOT,
) -> None:
    """Replace a group's daemon, and return when its limits are back.

    A hung daemon is replaced at once. A working one that has clients needs --force.

    \b
    Example:
      mps-agent restart gpu0
    """
    _ask(existing_group(root, group), admin.Restart(force))


def _ask(paths: GroupPaths, request: admin.Request) -> None:
    print(plain(admin.ask(paths, request, lambda line: print(plain(line), file=sys.stderr))))
