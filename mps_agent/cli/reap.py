"""`mps-agent reap` cleans up after dead agents."""

from typing import Annotated

from typer import Exit, Option

from mps_agent.cli.options import Root
from mps_agent.model.paths import DEFAULT_ROOT
from mps_agent.model.text import plain


def reap(
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be done.")] = False,
    force: Annotated[bool, Option("--force", help="Cut off clients that are left.")] = False,
    keep_directories: Annotated[
        bool, Option("--keep-directories", help="For an agent that will be back.")
    ] = False,
    root: Root = DEFAULT_ROOT,
) -> None:
    """Clean up after dead agents.

    It ends their processes, restores the compute mode and removes their directories.
    Supervised groups, other people's MPS daemons and directories that a container has mounted
    are left alone.

    \b
    Example:
      sudo mps-agent reap --dry-run
    """
    import asyncio

    from mps_agent.nvml.library import Nvml
    from mps_agent.tools.reap import Reaper

    reaper = Reaper(root, Nvml(), lambda line: print(plain(line)), dry_run, force, keep_directories)
    raise Exit(0 if asyncio.run(reaper.run()) else 1)
