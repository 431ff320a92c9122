"""`mps-agent hand-over` upgrades a host's running agent."""

from typer import Exit

from mps_agent.cli.options import Root
from mps_agent.model.paths import DEFAULT_ROOT
from mps_agent.model.status import State
from mps_agent.model.text import plain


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
    raise Exit(1 if any(group.state is State.DOWN for group in groups) else 0)
