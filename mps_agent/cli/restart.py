"""The commands that ask a supervisor to do something, through `agent.sock`."""

import sys
from typing import Annotated

from typer import Argument, Exit, Option

from mps_agent.cli.options import Group, Memory, OneGroup, Root, Threads, existing_group
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.limits import LimitRequest
from mps_agent.model.paths import DEFAULT_ROOT, GroupPaths
from mps_agent.model.status import GroupStatus, State
from mps_agent.model.text import plain
from mps_agent.rundir import admin
from mps_agent.rundir.status import groups_under, read_status

Force = Annotated[bool, Option("--force", help="Cut off the clients; with --drain, at the end.")]
Drain = Annotated[bool, Option("--drain", help="Wait for the clients to leave. Ctrl-C gives up.")]
Timeout = Annotated[
    float | None, Option(min=0, metavar="SECONDS", help="End of the drain. Default: never.")
]


def restart(
    group: OneGroup = None,
    every: Annotated[
        bool, Option("--all", envvar="MPS_AGENT_ALL", help="Every group, one after another.")
    ] = False,
    force: Force = False,
    drain: Drain = False,
    timeout: Timeout = None,
    root: Root = DEFAULT_ROOT,
) -> None:
    """Replace a group's daemon, and wait for its limits.

    A hung daemon is replaced at once. A working one that has clients needs --drain or --force.

    \b
    Examples:
      mps-agent restart gpu0
      mps-agent restart --all --drain --timeout 600
    """
    if every == (group is not None):
        raise UsageError("name one group, or give --all.")
    request = admin.Restart(force, drain, _checked(timeout, drain))
    if group is not None:
        _ask(existing_group(root, group), request)
        return
    if not (groups := groups_under(root)):
        raise AgentError(f"there are no groups in {root}. Start an agent, or check --root.")
    failed = False
    for paths in groups:
        try:
            if read_status(paths).state is State.STOPPED:
                print(f"{paths.name} stays stopped")
            else:
                _ask(paths, request)
        except AgentError as error:
            _remark(f"mps-agent: {error}")
            failed = True
    raise Exit(failed)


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
      mps-agent stop gpu1 --drain && nvidia-smi -i 1 -r && mps-agent start gpu1
    """
    _ask(existing_group(root, group), admin.Stop(force, drain, _checked(timeout, drain)))


def start(group: Group, root: Root = DEFAULT_ROOT) -> None:
    """Take a stopped GPU again, and wait for its limits.

    \b
    Example:
      mps-agent start gpu1
    """
    _ask(existing_group(root, group), admin.Start())


def limits(
    group: Group,
    memory_limit: Memory = None,
    thread_percentage: Threads = None,
    reset: Annotated[bool, Option("--reset", help="Go back to the configured limits.")] = False,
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
        _ask(paths, request)
    else:
        _show_limits(read_status(paths))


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
    _ask(existing_group(root, group), admin.Control(line))


def _show_limits(status: GroupStatus) -> None:
    if status.state not in (State.READY, State.DEGRADED):
        raise AgentError(
            f"{status.name} is {status.state}, so no limit is known to be in force "
            f"(wanted: {status.wanted_limits}). See `mps-agent status {status.name}`."
        )
    print(f"{status.name}: each new client gets {status.limits}")
    if status.wanted_limits != status.limits:
        print(f"Wanted, but not in force: {status.wanted_limits}.")
    if status.configured_limits is not None:
        print(f"That was set by hand; --reset goes back to {status.configured_limits}.")
    if status.tenants_known is not None:
        print("That is the ceiling, which follows the tenants' shares.")


def _checked(timeout: float | None, drain: bool) -> float | None:
    if timeout is not None and not drain:
        raise UsageError("--timeout ends a drain. Add --drain.")
    return timeout


def _ask(paths: GroupPaths, request: admin.Request) -> None:
    for line in admin.ask(paths, request, _remark).splitlines():
        print(plain(line), flush=True)


def _remark(line: str) -> None:
    print(plain(line, 4000), file=sys.stderr)
