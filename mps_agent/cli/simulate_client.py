"""`mps-agent simulate-client` plays a CUDA process for `--simulate`."""

import os
from typing import Annotated

from typer import Option

from mps_agent.cli.options import Group, Root, existing_group
from mps_agent.model.limits import parse_memory
from mps_agent.model.paths import DEFAULT_ROOT


def simulate_client(
    group: Group,
    allocate: Annotated[str, Option(metavar="Q", help="Simulated memory to hold.")] = "256M",
    uid: Annotated[int | None, Option(metavar="N", help="Pretend to be this user.")] = None,
    fault: Annotated[bool, Option("--fault", help="Cause a fatal GPU error.")] = False,
    linger: Annotated[bool, Option("--linger", help="Run on when the server is gone.")] = False,
    root: Root = DEFAULT_ROOT,
) -> None:
    """Be a CUDA process on a simulated group, until killed.

    \b
    Example:
      mps-agent simulate-client gpu0 --allocate 1G
    """
    from mps_agent.simulator.client import hold

    hold(
        existing_group(root, group),
        parse_memory(allocate),
        os.geteuid() if uid is None else uid,
        fault,
        linger,
        lambda line: print(line, flush=True),
    )
