"""These commands steer a running group, through its agent."""

import contextlib
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Annotated

from typer import Argument, Exit, Option

from mps_agent.cli.options import (
    AnyGroup,
    Group,
    Root,
    existing_group,
    option,
    with_settings,
)
from mps_agent.model.codes import Code
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.limits import LimitRequest
from mps_agent.model.paths import DEFAULT_ROOT, GroupPaths
from mps_agent.model.settings import AgentSettings, ClusterSettings
from mps_agent.model.status import GroupStatus, State
from mps_agent.model.text import duration, plain
from mps_agent.rundir import admin
from mps_agent.service.stderr import tell

CALL_OFF_WITHIN = 12  # seconds
Force = Annotated[
    bool, Option("--force", help="Cut off the clients. With --drain, wait until the timeout.")
]
Drain = Annotated[bool, Option("--drain", help="Wait for the clients to leave. Ctrl-C gives up.")]
Timeout = Annotated[
    float | None,
    Option(
        min=0,
        metavar="SECONDS",
        help="Give up the drain after this long. Default: never, or in a cluster about an hour.",
    ),
]


def drain_timeout(timeout: float | None, drain: bool) -> float | None:
    if timeout is not None and not drain:
        raise UsageError("--timeout ends a drain", "Add --drain.")
    return timeout


def send(paths: GroupPaths, request: admin.Request) -> None:
    from mps_agent.rundir.status import read_status

    with _telling_the_outcome(request, read_status(paths), lambda: read_status(paths)):
        _print(admin.ask(paths, request, _show_progress))


def send_anywhere(settings: ClusterSettings, name: str, request: admin.Request) -> None:
    """Send a request to a group on this host, or with --cluster to one on any node."""
    if not settings.cluster:
        send(existing_group(settings.root, name), request)
        return
    from mps_agent.tools.cluster.groups import GpuNotShared
    from mps_agent.tools.cluster.requests import RemoteGroup

    try:
        group = RemoteGroup(settings, name)
    except GpuNotShared as error:  # under KAI, as once a GPU has been emptied for its reset
        if isinstance(request, admin.Restart):
            raise
        _print(f"There is nothing to do: {error}")
        return
    with _telling_the_outcome(request, group.first_status, group.status):
        _print(group.ask(request, _show_progress))


def _show_progress(line: str) -> None:
    print(plain(line, 4000), file=sys.stderr)


def _print(answer: str) -> None:
    for line in answer.splitlines():
        print(plain(line), flush=True)


@contextlib.contextmanager
def _telling_the_outcome(
    request: admin.Request, before: GroupStatus, read: Callable[[], GroupStatus]
) -> Iterator[None]:
    """After Ctrl-C or SIGTERM, say whether a restart or a stop was called off in time."""
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        yield
    except KeyboardInterrupt:
        if isinstance(request, admin.Interruption):
            tell(f"interrupted. {_outcome(request, before, read)}")
        raise


def _outcome(request: admin.Request, before: GroupStatus, read: Callable[[], GroupStatus]) -> str:
    what = type(request).__name__.lower()
    code = Code.STOPPED_BY_OPERATOR if isinstance(request, admin.Stop) else Code.RESTART_REQUESTED
    with contextlib.suppress(AgentError):
        for _ in range(CALL_OFF_WITHIN if before.updated_at else 0):
            time.sleep(1)  # for the agent to hear of it
            if (now := read()).state is State.UNSUPERVISED or not now.updated_at:
                break
            if now.event_counts.get(code, 0) > before.event_counts.get(code, 0):
                return f"The {what} of {now.full_name} had already been carried out."
            if not now.draining:
                return f"The {what} of {now.full_name} was called off, and nothing was changed."
    return f"Whether the {what} was called off in time is not known. `events` shows that."


@with_settings
def restart(
    settings: ClusterSettings,
    group: AnyGroup = None,
    every: Annotated[
        bool, Option("--all", envvar="MPS_AGENT_ALL", help="Restart every group in turn.")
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
    if group is not None:
        send_anywhere(settings, group, request)
        return
    from mps_agent.rundir.status import groups_under, read_status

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
            tell(error)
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
    from mps_agent.rundir.status import read_status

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


@with_settings
def stop(
    settings: ClusterSettings,
    group: Group,
    force: Force = False,
    drain: Drain = False,
    timeout: Timeout = None,
) -> None:
    """Stop sharing one GPU, for a reset or driver work.

    Its daemon and server end and the agent closes it, while the other GPUs run on. It stays
    stopped over a restart of the agent.

    \b
    Examples:
      mps-agent stop gpu1 --drain && nvidia-smi -i UUID -r && mps-agent start gpu1
      kubectl mps stop node7/gpu1 --drain
    """
    send_anywhere(settings, group, admin.Stop(force, drain, drain_timeout(timeout, drain)))


@with_settings
def start(settings: ClusterSettings, group: Group) -> None:
    """Share a stopped GPU again, and wait for its limits.

    \b
    Example:
      mps-agent start gpu1
    """
    send_anywhere(settings, group, admin.Start())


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
        bool, Option("--all", allow_from_autoenv=False, help="Renew the whole cluster.")
    ] = False,
    yes: Annotated[
        bool,
        Option("--yes", allow_from_autoenv=False, help="Carry the plan out, and not only show it."),
    ] = False,
    timeout: Annotated[
        float, Option(min=0, metavar="SECONDS", help="Wait this long for a budget, or for a pod.")
    ] = 600,
) -> None:
    """Replace outdated agents, and reservations that have no MPS.

    Under KAI, it closes all such GPUs to the scheduler. It then evicts all pods of one GPU
    together, as their disruption budgets allow, and waits for their replacements before the next
    GPU. It replaces a device plugin or DRA driver only on a node that has no tenants. It exits
    with 1 if it had to leave any as it was.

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


@with_settings
def reap(
    settings: ClusterSettings,
    group: AnyGroup = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be done.")] = False,
    force: Annotated[
        bool, Option("--force", help="Cut off clients, and remove groups that pods may still use.")
    ] = False,
    keep_directories: Annotated[
        bool, Option("--keep-directories", help="Keep the groups' files for the next agent.")
    ] = False,
) -> None:
    """Clean up after dead agents.

    It ends their processes, restores the compute mode and removes their directories. It leaves
    alone supervised groups, other people's MPS daemons and directories that a container has
    mounted. Exits 1 if a dead group is left.

    \b
    Examples:
      sudo mps-agent reap --dry-run
      kubectl mps reap node7/gpu3
    """
    if settings.cluster:
        from mps_agent.tools.cluster.requests import RemoteGroup

        if group is None or keep_directories:
            raise UsageError("name one group: in a cluster, `reap` removes one dead group's files.")
        _print(RemoteGroup(settings, group).ask(admin.Reap(force, dry_run), _show_progress))
        return
    import asyncio

    from mps_agent.nvml.library import Nvml
    from mps_agent.tools.reap import Reaper

    only = group and existing_group(settings.root, group).name
    reaper = Reaper(settings.root, Nvml(), _print, dry_run, force, keep_directories)
    raise Exit(0 if asyncio.run(reaper.run(only)) else 1)
