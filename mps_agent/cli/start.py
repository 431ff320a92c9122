"""`mps-agent start` makes the agent take a stopped GPU again."""

from mps_agent.cli.options import Group, Root, existing_group
from mps_agent.cli.requests import send
from mps_agent.model.paths import DEFAULT_ROOT
from mps_agent.rundir import admin


def start(group: Group, root: Root = DEFAULT_ROOT) -> None:
    """Take a stopped GPU again, and wait for its limits.

    \b
    Example:
      mps-agent start gpu1
    """
    send(existing_group(root, group), admin.Start())
