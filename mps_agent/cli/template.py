"""`mps-agent template` prints the files that a host needs."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument

from mps_agent.linux.procfs import own_command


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
    program = " ".join(f'"{word}"' if " " in word else word for word in own_command())
    print(text.replace("/usr/local/bin/mps-agent", program), end="")
