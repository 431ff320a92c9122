"""The commands for looking after a machine: diagnosis, cleaning up, and setting up."""

import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from mps_agent.cli.options import Config, Json, Root
from mps_agent.cli.status import print_json
from mps_agent.model.paths import DEFAULT_ROOT
from mps_agent.model.text import plain


def doctor(
    client: Annotated[
        bool, Option("--client", help="Ask only: would CUDA here be limited, and to what?")
    ] = False,
    pid: Annotated[
        int | None, Option(min=1, metavar="N", help="Ask that about a running process.")
    ] = None,
    json: Json = False,
    config: Config = None,
    root: Root = DEFAULT_ROOT,
) -> None:
    """Look for known faults, and name each cure.

    It works out whether it is on a host, in a reservation pod or in a client's container, and
    changes nothing. Exits 1 if it finds an error; warnings leave the status at 0.

    \b
    Examples:
      sudo mps-agent doctor
      mps-agent exec gpu0 -- mps-agent doctor
      sudo mps-agent doctor --pid 41207
    """
    from mps_agent.tools.doctor.examine import examine

    report = examine(root, config, client, pid)
    if json:
        print_json(report)
    else:
        from mps_agent.cli import screen, tables

        screen.show(tables.diagnosis(report))
    raise Exit(0 if report.ok else 1)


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


class Template(StrEnum):
    UNIT = "unit"
    CONFIG = "config"


def template(which: Annotated[Template, Argument(metavar="unit|config")]) -> None:
    """Print the systemd unit, or an example config file.

    \b
    Example:
      mps-agent template unit | sudo tee /etc/systemd/system/mps-agent.service
    """
    name = "mps-agent.service" if which is Template.UNIT else "config.toml"
    text = (Path(__file__).parents[1] / "sources/host" / name).read_text()
    program = os.path.abspath(sys.argv[0])
    if program.endswith(".py"):
        program = f"{sys.executable} -m mps_agent"
    elif " " in program:
        program = f'"{program}"'
    print(text.replace("/usr/local/bin/mps-agent", program), end="")
