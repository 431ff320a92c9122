"""The commands that only read what supervisors publish."""

import sys
from collections.abc import Sequence
from typing import Annotated

import msgspec
from typer import Argument, Exit, Option

from mps_agent.cli.options import GroupLabel, Json, KaiNamespace, Root, existing_group
from mps_agent.groups.paths import DEFAULT_ROOT
from mps_agent.groups.status import VERSION, GroupStatus, State, read_all, read_status
from mps_agent.kube.names import GROUP_LABEL, KAI_NAMESPACE


def status(
    group: Annotated[str | None, Argument(metavar="[GROUP]", help="Only this group.")] = None,
    json: Json = False,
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
      mps-agent status gpu0 --json
    """
    groups: Sequence[GroupStatus]
    if cluster:
        from mps_agent.kube.census import census

        groups = census(kai_namespace, group_label, group)
    else:
        groups = read_all(root) if group is None else [read_status(existing_group(root, group))]
    if json:
        print_json({"version": VERSION, "groups": groups})
    elif groups:
        from mps_agent.cli import tables

        view = tables.cluster if cluster else tables.overview if group is None else tables.detail
        tables.show(view(groups))
    elif cluster:
        print(f"No reservation pods in namespace {kai_namespace}.", file=sys.stderr)
    else:
        print(f"No groups in {root}. Start `mps-agent run`, or check --root.", file=sys.stderr)
    raise Exit(0 if groups and all(each.state is State.READY for each in groups) else 1)


def print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode())
