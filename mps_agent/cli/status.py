"""`mps-agent status` shows what the agents have published."""

import sys
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, NoReturn

import msgspec
from typer import Exit, Option

from mps_agent.cli.options import (
    Json,
    OneGroup,
    existing_group,
    print_json,
    with_settings,
)
from mps_agent.model.status import VERSION, GroupStatus, State
from mps_agent.model.text import plain
from mps_agent.rundir.status import read_all, read_status
from mps_agent.settings import KaiSettings

if TYPE_CHECKING:
    from rich.console import RenderableType


@with_settings
def status(
    settings: KaiSettings,
    group: OneGroup = None,
    json: Json = False,
    watch: Annotated[
        bool, Option("--watch", "-w", help="A live view; with --json, one line at each look.")
    ] = False,
    cluster: Annotated[
        bool, Option("--cluster", help="Every KAI group in the cluster, through the API server.")
    ] = False,
) -> None:
    """Show each group's state, limits and clients.

    Exits 0 only if every listed group is ready. It never touches a daemon, so it works while
    daemon or agent is hung or dead.

    \b
    Examples:
      mps-agent status
      mps-agent status gpu0 --watch
    """
    root = settings.root
    kai_namespace = settings.kai_namespace
    only = None if cluster or group is None else existing_group(root, group)
    nothing = (
        f"No reservation pods in namespace {kai_namespace}."
        if cluster
        else f"No groups in {root}. Start `mps-agent run`, or check --root."
    )

    def read() -> Sequence[GroupStatus]:
        if cluster:
            from mps_agent.tools.cluster import cluster_status

            return cluster_status(kai_namespace, settings.group_label, group)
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
