"""The commands that only read what supervisors publish."""

import sys
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, NoReturn

import msgspec
from typer import Exit, Option

from mps_agent.cli.options import (
    Group,
    GroupLabel,
    Json,
    KaiNamespace,
    OneGroup,
    Root,
    existing_group,
)
from mps_agent.k8s.names import GROUP_LABEL, KAI_NAMESPACE
from mps_agent.model.paths import DEFAULT_ROOT
from mps_agent.model.status import VERSION, GroupStatus, State
from mps_agent.model.text import plain
from mps_agent.rundir.status import read_all, read_status

if TYPE_CHECKING:
    from rich.console import RenderableType


def status(
    group: OneGroup = None,
    json: Json = False,
    watch: Annotated[
        bool, Option("--watch", "-w", help="A live view; with --json, one line at each look.")
    ] = False,
    cluster: Annotated[
        bool, Option("--cluster", help="Every KAI group in the cluster, through the API server.")
    ] = False,
    kai_namespace: KaiNamespace = KAI_NAMESPACE,
    group_label: GroupLabel = GROUP_LABEL,
    root: Root = DEFAULT_ROOT,
) -> None:
    """Show each group's state, limits and clients.

    Exits 0 only if every listed group is ready. It never touches a daemon, so it works while
    daemon or agent is hung or dead.

    \b
    Examples:
      mps-agent status
      mps-agent status gpu0 --watch
    """
    only = None if cluster or group is None else existing_group(root, group)
    nothing = (
        f"No reservation pods in namespace {kai_namespace}."
        if cluster
        else f"No groups in {root}. Start `mps-agent run`, or check --root."
    )

    def read() -> Sequence[GroupStatus]:
        if cluster:
            from mps_agent.tools.cluster import cluster_status

            return cluster_status(kai_namespace, group_label, group)
        return [read_status(only)] if only else read_all(root)

    def view(groups: Sequence[GroupStatus]) -> "RenderableType":
        from mps_agent.cli import tables

        layout = tables.cluster if cluster else tables.detail if only else tables.overview
        return layout(groups) if groups else tables.text(nothing)

    if watch:
        _watch(read, None if json else view, interval=10 if cluster else 1)
    groups = read()
    if json:
        print_json({"version": VERSION, "groups": groups})
    elif groups:
        from mps_agent.cli.screen import show

        show(view(groups))
    else:
        print(plain(nothing), file=sys.stderr)
    raise Exit(0 if groups and all(each.state is State.READY for each in groups) else 1)


def _watch(
    read: Callable[[], Sequence[GroupStatus]],
    view: Callable[[Sequence[GroupStatus]], "RenderableType"] | None,
    interval: float,
) -> NoReturn:
    if view:
        from mps_agent.cli.screen import keep_showing

        keep_showing(lambda: view(read()), interval)
    while True:
        print(msgspec.json.encode({"version": VERSION, "groups": read()}).decode(), flush=True)
        time.sleep(interval)


def logs(
    group: Group,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on as the log grows.")] = False,
    lines: Annotated[
        int | None, Option("--lines", "-n", min=0, metavar="N", help="Only the last N.")
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Keep the lines that probes cause.")] = False,
    root: Root = DEFAULT_ROOT,
) -> None:
    """Show a group's MPS log, without probe noise.

    \b
    Example:
      mps-agent logs gpu0 -f
    """
    from mps_agent.mps.transcript import Transcript

    transcript = Transcript(existing_group(root, group), raw)
    found = transcript.history()
    found = found if lines is None else found[max(0, len(found) - lines) :]
    while True:
        print("".join(f"{plain(line, 4000)}\n" for line in found), end="", flush=True)
        if not follow:
            return
        time.sleep(0.1)
        found = transcript.news()


def print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode())
