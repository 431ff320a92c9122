"""`mps-agent ctl` passes a raw command to a daemon."""

from typing import Annotated

from typer import Argument

from mps_agent.cli.options import Group, Root, existing_group
from mps_agent.cli.requests import send
from mps_agent.model.errors import UsageError
from mps_agent.model.paths import DEFAULT_ROOT
from mps_agent.rundir import admin


def ctl(
    group: Group,
    words: Annotated[list[str], Argument(metavar="WORD...", help="One control command.")],
    root: Root = DEFAULT_ROOT,
) -> None:
    """Pass a raw command to a group's daemon.

    It waits its turn in the supervisor's queue, so it cannot collide with a probe.

    \b
    Examples:
      mps-agent ctl gpu0 ps
      mps-agent ctl gpu0 terminate_client 41150 41207
    """
    line = " ".join(words)
    if not line.isprintable():
        raise UsageError("a command is one line of printable text.")
    send(existing_group(root, group), admin.Control(line))
