"""`mps-agent doctor` looks for known faults."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from mps_agent.cli.options import Json, Root, option, print_json
from mps_agent.model.paths import DEFAULT_ROOT
from mps_agent.settings import RunSettings


def doctor(
    client: Annotated[
        bool, Option("--client", help="Ask only: would CUDA here be limited, and to what?")
    ] = False,
    pid: Annotated[
        int | None, Option(min=1, metavar="N", help="Ask that about a running process.")
    ] = None,
    json: Json = False,
    config: Annotated[Path | None, option(RunSettings.config)] = None,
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
