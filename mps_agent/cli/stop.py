"""`mps-agent stop` makes the agent let go of one GPU."""

from mps_agent.cli.options import Group, Root, existing_group
from mps_agent.cli.requests import Drain, Force, Timeout, drain_timeout, send
from mps_agent.model.paths import DEFAULT_ROOT
from mps_agent.rundir import admin


def stop(
    group: Group,
    force: Force = False,
    drain: Drain = False,
    timeout: Timeout = None,
    root: Root = DEFAULT_ROOT,
) -> None:
    """Let go of one GPU, for a reset or driver work.

    Its daemon and server end and the agent closes it, while the other GPUs run on. It stays
    stopped over a restart of the agent.

    \b
    Example:
      mps-agent stop gpu1 --drain && nvidia-smi -i UUID -r && mps-agent start gpu1
    """
    send(existing_group(root, group), admin.Stop(force, drain, drain_timeout(timeout, drain)))
