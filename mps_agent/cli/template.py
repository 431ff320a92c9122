"""`mps-agent template` prints the files that a host needs."""

import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument


class Template(StrEnum):
    """These are the files that the command can print."""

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
