"""These commands steer a running group, through its agent."""

from typing import Annotated

from typer import Argument, Exit, Option

from mps_agent.cli.options import (
    AnyGroup,
    Group,
    Root,
    existing_group,
    option,
    remark,
    with_settings,
)
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.limits import LimitRequest
from mps_agent.model.paths import DEFAULT_ROOT, GroupPaths
from mps_agent.model.settings import AgentSettings, ClusterSettings
from mps_agent.model.status import GroupStatus, State
from mps_agent.model.text import duration, plain
from mps_agent.rundir import admin
from mps_agent.rundir.status import groups_under, read_status

Force = Annotated[bool, Option("--force", help="Cut off the clients; with --drain, at the end.")]
Drain = Annotated[bool, Option("--drain", help="Wait for the clients to leave. Ctrl-C gives up.")]
Timeout = Annotated[
    float | None, Option(min=0, metavar="SECONDS", help="End of the drain. Default: never.")
]


def drain_timeout(timeout: float | None, drain: bool) -> float | None:
    if timeout is not None and not drain:
        raise UsageError("--timeout ends a drain", "Add --drain.")
    return timeout


def send(paths: GroupPaths, request: admin.Request) -> None:
    for line in admin.ask(paths, request, remark).splitlines():
        print(plain(line), flush=True)


@with_settings
def restart(
    settings: ClusterSettings,
    group: AnyGroup = None,
    every: Annotated[
        bool, Option("--all", envvar="MPS_AGENT_ALL", help="Every group, one after another.")
    ] = False,
    force: Force = False,
    drain: Drain = False,
    timeout: Timeout = None,
) -> None:
    """Replace a group's daemon, and wait for its limits.

    A hung daemon is replaced at once. A working one that has clients needs --drain or --force.

    \b
    Examples:
      mps-agent restart gpu0
      mps-agent restart --all --drain --timeout 600
      kubectl mps restart node7/gpu0 --drain
    """
    root = settings.root
    if settings.cluster and (every or group is None):
        raise UsageError("name one group: in a cluster, groups are restarted one at a time.")
    if every == (group is not None):
        raise UsageError("name one group, or give --all.")
    request = admin.Restart(force, drain, drain_timeout(timeout, drain))
    if settings.cluster and group is not None:
        from mps_agent.tools.cluster.restart import restart_in_cluster

        print(plain(restart_in_cluster(settings, group, request, remark)))
        return
    if group is not None:
        send(existing_group(root, group), request)
        return
    if not (groups := groups_under(root)):
        raise AgentError(f"there are no groups in {root}", "Start an agent, or check --root.")
    failed = False
    for paths in groups:
        try:
            if read_status(paths).state is State.STOPPED:
                print(f"{paths.name} stays stopped")
            else:
                send(paths, request)
        except AgentError as error:
            remark(f"mps-agent: {error}")
            failed = True
    raise Exit(1 if failed else 0)


# Flags only: a shell that has the agent's own variables must be able to look without changing.
_Memory = Annotated[str | None, option(AgentSettings.memory_limit, from_variable=False)]
_Threads = Annotated[str | None, option(AgentSettings.thread_percentage, from_variable=False)]


def limits(
    group: Group,
    memory_limit: _Memory = None,
    thread_percentage: _Threads = None,
    reset: Annotated[
        bool, Option("--reset", help="Go back to the configured limits.", allow_from_autoenv=False)
    ] = False,
    root: Root = DEFAULT_ROOT,
) -> None:
    """Show a group's limits, or change them for new clients.

    A change outlasts restarts of daemon and agent. It ends with --reset, a change to the
    configured value, or a reboot.

    \b
    Examples:
      mps-agent limits gpu0
      mps-agent limits gpu0 --memory-limit 4G --thread-percentage none
    """
    paths = existing_group(root, group)
    LimitRequest.parse(memory_limit, thread_percentage)
    if (request := admin.Limit(memory_limit, thread_percentage, reset)) != admin.Limit():
        send(paths, request)
    else:
        _show_limits(read_status(paths))


def _show_limits(status: GroupStatus) -> None:
    if status.state not in (State.READY, State.DEGRADED):
        raise AgentError(
            f"{status.name} is {status.state}, so no limit is known to be in force (wanted: "
            f"{status.wanted_limits})",
            f"See `mps-agent status {status.name}`.",
        )
    print(f"{status.name}: each new client gets {status.limits}")
    if seconds := status.limits_unverified_for:
        print(f"That was last read back {duration(seconds)} ago, and may have changed.")
    if status.wanted_limits != status.limits:
        print(f"Wanted, but not in force: {status.wanted_limits}.")
    if status.configured_limits is not None:
        print(f"That was set by hand; --reset goes back to {status.configured_limits}.")
    if status.tenants_known is not None:
        print("That is the ceiling, which follows the tenants' shares.")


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


def start(group: Group, root: Root = DEFAULT_ROOT) -> None:
    """Take a stopped GPU again, and wait for its limits.

    \b
    Example:
      mps-agent start gpu1
    """
    send(existing_group(root, group), admin.Start())


def ctl(
    group: Group,
    words: Annotated[list[str], Argument(metavar="WORD...", help="One control command.")],
    root: Root = DEFAULT_ROOT,
) -> None:
    """Pass a raw command to a group's daemon.

    It waits its turn in the supervisor's queue, so it cannot collide with a probe.

    \b
    Examples:
      mps-agent ctl gpu0 ps
      mps-agent ctl gpu0 terminate_client 41150 41207
    """
    line = " ".join(words)
    if not line.isprintable():
        raise UsageError("a command is one line of printable text.")
    send(existing_group(root, group), admin.Control(line))


@with_settings
def renew(
    settings: ClusterSettings,
    name: Annotated[
        str | None, Argument(metavar="[GROUP|NODE]", help="Only this group, or this node.")
    ] = None,
    every: Annotated[
        bool, Option("--all", allow_from_autoenv=False, help="The whole cluster.")
    ] = False,
    yes: Annotated[
        bool, Option("--yes", allow_from_autoenv=False, help="Do it. Without this, show the plan.")
    ] = False,
    timeout: Annotated[
        float, Option(min=0, metavar="SECONDS", help="Wait this long for a budget, or for a pod.")
    ] = 600,
) -> None:
    """Replace outdated agents, and reservations that have no MPS.

    Under KAI, it evicts all pods of one GPU together, as their disruption budgets allow, and then
    goes on to the next GPU. It replaces a device plugin or DRA driver only on a node that has no
    tenants. It exits with 1 if it had to leave any as it was.

    \b
    Examples:
      kubectl mps renew --all
      kubectl mps renew node7 --yes
    """
    import asyncio

    from mps_agent.tools.cluster.renew import Renewer

    if every == (name is not None):
        raise UsageError("name one group or node, or give --all.")

    async def run() -> bool:
        renewer = Renewer(settings, timeout, lambda line: print(plain(line, 4000), flush=True))
        return await renewer.run(name, yes)

    if not asyncio.run(run()):
        raise Exit(1)
