"""These commands install and upgrade the agent on a host."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from mps_agent.cli.options import Root, remark
from mps_agent.linux.procfs import own_command
from mps_agent.model.paths import DEFAULT_ROOT
from mps_agent.model.reasons import Code
from mps_agent.model.status import State
from mps_agent.model.text import plain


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
    program = " ".join(f'"{word}"' if " " in word else word for word in own_command())
    print(text.replace("/usr/local/bin/mps-agent", program), end="")


def hand_over(root: Root = DEFAULT_ROOT) -> None:
    """Replace a host's running agent with the installed version.

    Daemons and clients run on. If the new version does not start, or refuses the configuration,
    the old agent stays. SIGUSR2 does the same, without waiting.

    \b
    Example:
      pip install --upgrade . && mps-agent hand-over
    """
    from mps_agent.tools import handover

    groups = handover.hand_over(root)
    for group in groups:
        agent = "no agent" if group.state is State.UNSUPERVISED else f"agent {group.agent_version}"
        print(plain(f"{group.name}: {group.state}, daemon {group.daemon_pid or '-'}, {agent}"))
    failed = [g for g in groups if g.state is State.DOWN or g.reason_code == Code.SETUP_FAILED]
    for group in failed:
        remark(f"mps-agent: {group.name}: {group.explanation}")
    raise Exit(1 if failed else 0)
