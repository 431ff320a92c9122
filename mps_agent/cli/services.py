"""The commands that run an agent or a service, and those that install one on a host."""

import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from mps_agent.cli.options import Root, with_settings
from mps_agent.linux.procfs import own_command
from mps_agent.model.codes import Code
from mps_agent.model.errors import UsageError
from mps_agent.model.paths import DEFAULT_ROOT
from mps_agent.model.settings import (
    AgentSettings,
    DraSettings,
    NodeSettings,
    PluginSettings,
    ReserveSettings,
    RunSettings,
    WebhookSettings,
)
from mps_agent.model.status import State
from mps_agent.model.text import plain
from mps_agent.service.stderr import tell

if TYPE_CHECKING:
    from mps_agent.supervisor.root import Backend


@with_settings
def run(
    flags: RunSettings,
    command: Annotated[
        list[str] | None,
        Argument(metavar="[-- COMMAND...]", help="Run this as a client, with a daemon."),
    ] = None,
    check: Annotated[
        bool, Option("--check", help="Print what would be supervised, and start nothing.")
    ] = False,
) -> None:
    """Supervise this host's GPUs, one MPS daemon each.

    SIGHUP reads the config file again. Flags and variables beat it.

    With a command, it becomes that command, as a client on the one visible GPU. Unless the host's
    agent serves that GPU, the user's jobs there share a daemon of their own. That needs no root.

    \b
    Examples:
      mps-agent run --memory-limit 25% --thread-percentage 25
      mps-agent run --gpu 0 --group inference --memory-limit 4G
      mps-agent run --config new.toml --check
      mps-agent run --simulate
      mps-agent run --thread-percentage 50 -- mpirun -n 4 ./solver
    """
    import asyncio

    from mps_agent.linux.procfs import is_user
    from mps_agent.service.lifecycle import serve
    from mps_agent.sources.host.run import Host

    if command:
        from mps_agent.tools.job import run_job

        if check or "--" not in sys.argv:
            raise UsageError(
                f"`run` takes {command[0]!r} for a command", "Put `--` before one, without --check."
            )
        run_job(flags, command, lambda own: backend(own, own.simulated_gpus))
    if "--" in sys.argv:
        raise UsageError("there is no command after `--`", "Give one, or leave `--` out.")
    if flags.simulate and flags.root == DEFAULT_ROOT and os.geteuid() != 0:
        flags.root = Path(f"/tmp/mps-agent-simulated-{os.geteuid()}")
        print(f"For the other commands: export MPS_AGENT_ROOT={flags.root}", file=sys.stderr)
    host = Host(flags, backend(flags, flags.simulated_gpus))
    if not check:
        serve(host.run, flags.log_format)
        return
    groups = asyncio.run(host.check())
    for name in {
        name for each in groups if each.booking_rules for name in each.booking_rules.by_user
    }:
        if not (name.isdigit() or is_user(name)):
            tell(f"warning: [user.{name}] names no user of this host")
    for each in groups:
        priority = each.settings.client_priority
        print(plain(f"{each.name}: {each.gpu}, {each.limits}, {priority} priority"))


@with_settings
def reserve(settings: ReserveSettings) -> None:
    """Be the entrypoint of a KAI reservation pod.

    Takes POD_NAME, POD_NAMESPACE, and in-cluster credentials or KUBECONFIG.
    """
    from mps_agent.service.lifecycle import serve
    from mps_agent.sources.kai.reserve import Reservation

    serve(Reservation(settings, backend(settings)).run, settings.log_format)


@with_settings
def device_plugin(settings: PluginSettings) -> None:
    """Offer this node's GPUs to the kubelet, in shares.

    The chart runs this. With NODE_NAME and credentials it also accounts by pod.
    """
    from mps_agent.service.lifecycle import serve
    from mps_agent.sources.deviceplugin.service import Plugin

    chosen = backend(settings, settings.simulated_gpus)
    serve(lambda signals: Plugin(settings, chosen).run(signals), settings.log_format)


@with_settings
def dra(settings: DraSettings) -> None:
    """Offer this node's GPUs to ResourceClaims, in exact shares.

    The chart runs this. It needs NODE_NAME, and in-cluster credentials or KUBECONFIG.
    """
    from mps_agent.service.lifecycle import serve
    from mps_agent.sources.dra.service import DraDriver

    chosen = backend(settings, settings.simulated_gpus)
    serve(lambda signals: DraDriver(settings, chosen).run(signals), settings.log_format)


@with_settings
def node(settings: NodeSettings) -> None:
    """Serve a node's metrics and CSI volumes, and remove its dead groups."""
    from mps_agent.node.service import serve_node
    from mps_agent.service.lifecycle import serve

    serve(lambda signals: serve_node(settings, signals), settings.log_format)


@with_settings
def webhook(settings: WebhookSettings) -> None:
    """Serve the admission webhook for KAI's pods."""
    from mps_agent.service.lifecycle import serve
    from mps_agent.sources.kai.webhook.server import serve_webhook

    serve(lambda signals: serve_webhook(settings, signals), settings.log_format)


def backend(settings: AgentSettings, simulated_gpus: int = 1) -> "Backend":
    """Choose NVIDIA's driver or the simulator, which nothing else may load."""
    from mps_agent.supervisor.root import Backend

    if settings.simulate:
        from mps_agent.simulator.driver import PROGRAMS, SimulatedGpus

        return Backend(SimulatedGpus(settings.root, simulated_gpus), lambda: PROGRAMS)

    from mps_agent.mps.programs import find_programs
    from mps_agent.nvml.library import Nvml

    return Backend(Nvml(), find_programs)


class TemplateName(StrEnum):
    UNIT = "unit"
    CONFIG = "config"


def template(which: Annotated[TemplateName, Argument(metavar="unit|config")]) -> None:
    """Print the systemd unit, or an example config file.

    \b
    Example:
      mps-agent template unit | sudo tee /etc/systemd/system/mps-agent.service
    """
    name = "mps-agent.service" if which is TemplateName.UNIT else "config.toml"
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
        tell(f"{group.name}: {group.explanation}")
    raise Exit(1 if failed else 0)
