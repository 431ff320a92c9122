"""These commands show what the agents have published: `status`, and `capacity`."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, NoReturn, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from typer import Exit, Option

from mps_agent.cli.history import event_line
from mps_agent.cli.options import (
    AnyGroup,
    Json,
    Namespace,
    existing_group,
    in_namespace,
    print_json,
    with_settings,
)
from mps_agent.model import fleet
from mps_agent.model.errors import UsageError
from mps_agent.model.events import Event
from mps_agent.model.fleet import Totals, has_problem
from mps_agent.model.settings import ClusterSettings
from mps_agent.model.status import VERSION, ClientStatus, GroupStatus, State
from mps_agent.model.text import plain

if TYPE_CHECKING:
    from rich.console import RenderableType

T = TypeVar("T")
LAST_EVENTS = 5
ARGUMENTS_DEADLINE = 2.0


class StatusDocument(Struct, frozen=True, omit_defaults=True):
    """What `status --json` prints."""

    version: int
    groups: Sequence[GroupStatus]
    events: Sequence[Event] | None = None  # only for a single group
    problems: Sequence[Any] | None = None  # only with --cluster
    totals: Totals | None = None  # only for several groups: with --cluster, or with --problems


@with_settings
def status(
    settings: ClusterSettings,
    group: AnyGroup = None,
    namespace: Namespace = None,
    node: Annotated[
        str | None,
        Option(
            metavar="NAME", help="With --cluster: show only this node.", allow_from_autoenv=False
        ),
    ] = None,
    problems: Annotated[
        bool, Option("--problems", help="Show only groups that are not ready or have violations.")
    ] = False,
    json: Json = False,
    watch: Annotated[
        bool,
        Option("--watch", "-w", help="Keep the view current. With --json, print a line each time."),
    ] = False,
) -> None:
    """Show each group's state, limits and clients.

    Exits 0 only if every listed group is ready, or with --problems if it finds none. It never
    touches a daemon, so it also works while a daemon or an agent is hung. For a single group, it
    shows the last events too.

    \b
    Examples:
      mps-agent status
      mps-agent status gpu0 --watch
      kubectl mps status --problems
      kubectl mps status team-a/trainer-0
      kubectl mps status -n team-a
    """
    if (node or problems) and (group or namespace):
        raise UsageError("--node and --problems choose among all groups", "Name no group or pod.")
    if node and not settings.cluster:
        raise UsageError("--node looks at a cluster", "Add --cluster, or use `kubectl mps`.")
    if own := in_namespace(settings, namespace, group):
        _show_namespace(settings, *own, json, watch)
    cluster = settings.cluster
    read_all = _cluster_reader(settings, group, node) if cluster else _local_reader(settings, group)

    def read() -> StatusDocument:
        look = read_all()
        if look.groups and group is None and (cluster or problems):
            shown = [each for each in look.groups if not problems or has_problem(each)]
            return replace(look, groups=shown, totals=Totals.of(look.groups))
        return look

    nothing = (
        f"No groups: no reservation pods in namespace {settings.kai_namespace}, and no other agent."
        if cluster
        else f"No groups in {settings.root}. Start `mps-agent run`, or check --root."
    )

    def view(look: StatusDocument) -> "RenderableType":
        from mps_agent.cli import tables

        if look.groups:
            return _layout(look)
        lines = [*map(str, look.problems or ()), f"No problems. {look.totals}"]
        return tables.lines(lines if look.totals else [nothing])

    if watch:
        _watch(read, None if json else view, interval=10 if cluster else 1)
    look = read()
    if json:
        print_json(look)
    elif look.groups or look.totals:
        from mps_agent.cli.tables import show

        show(view(look))
    else:
        for line in (nothing, *map(str, look.problems or ())):
            print(plain(line), file=sys.stderr)
    if problems:
        raise Exit(0 if look.totals and not look.groups else 1)
    is_ready = all(each.state is State.READY for each in look.groups)
    raise Exit(0 if is_ready and (look.groups or look.totals) else 1)


@with_settings
def capacity(
    settings: ClusterSettings,
    models: Annotated[
        bool, Option("--models", help="Only list what a pod can ask for. This needs no role.")
    ] = False,
    json: Json = False,
) -> None:
    """Show how much of a cluster's GPU memory is booked and used.

    It adds up by model and by namespace, and says how many GPUs the booked shares would fit on.
    Under KAI, it sees only the GPUs that are shared now. Exits 1 if it had to leave a GPU out.

    \b
    Examples:
      kubectl mps capacity
      kubectl mps capacity --models
    """
    from mps_agent.cli import cluster_table, tables

    if models:
        _show_offers(settings, json)
    look = _cluster_reader(settings, None, None)()
    found = fleet.capacity(look.groups)
    if json:
        print_json(found)
    else:
        tables.show(cluster_table.of_capacity(found, look.problems or ()))
    raise Exit(1 if found.unknown or not found.models else 0)


def _show_offers(settings: ClusterSettings, json: bool) -> NoReturn:
    import asyncio

    from mps_agent.cli import cluster_table, tables
    from mps_agent.tools.cluster.view import Cluster

    found = asyncio.run(Cluster(settings).offers())
    if json:
        print_json(found)
    else:
        tables.show(cluster_table.of_offers(found))
    raise Exit(0 if found.offers and not found.silent_nodes else 1)


def _show_namespace(
    settings: ClusterSettings, namespace: str, pod: str | None, json: bool, watch: bool
) -> NoReturn:
    import asyncio

    from mps_agent.cli import cluster_table, tables
    from mps_agent.tools.cluster.namespace import NamespaceView, look_at_namespace
    from mps_agent.tools.cluster.view import Cluster

    loop, cluster = asyncio.new_event_loop(), Cluster(settings)

    def read() -> NamespaceView:
        return loop.run_until_complete(look_at_namespace(cluster, namespace, pod))

    if watch:
        _watch(read, None if json else cluster_table.of_namespace, interval=10)
    view = read()
    if json:
        print_json(view)
    else:
        tables.show(cluster_table.of_namespace(view))
    present = (v for each in view.pods for v in each.violations if not v.reported_at)
    raise Exit(1 if any(present) else 0)


def _local_reader(settings: ClusterSettings, group: str | None) -> Callable[[], StatusDocument]:
    from mps_agent.rundir.history import read_events
    from mps_agent.rundir.status import read_all, read_status

    if group is None:
        return lambda: StatusDocument(VERSION, _with_arguments(read_all(settings.root)))
    paths = existing_group(settings.root, group)
    return lambda: StatusDocument(
        VERSION, _with_arguments([read_status(paths)]), read_events([paths])[0][-LAST_EVENTS:]
    )


def _with_arguments(groups: Sequence[GroupStatus]) -> list[GroupStatus]:
    """Add the arguments that our caller may read, except a pod's, which are its team's affair."""
    from mps_agent.linux.procfs import Identity, command_line_of

    found: dict[ClientStatus, str | None] = {}

    def read() -> None:
        for process in (each for g in groups for each in (*g.clients, *g.other_processes)):
            if process.started is not None and not process.pod:
                found[process] = command_line_of(Identity(process.pid, process.started))

    def completed(processes: Sequence[ClientStatus]) -> list[ClientStatus]:
        return [replace(each, command=found.get(each) or each.command) for each in processes]

    # A process that is stuck in the driver blocks its reader, so `--watch` starts no second one.
    if not any(thread.name == "arguments" for thread in threading.enumerate()):
        with contextlib.suppress(RuntimeError):  # no thread is to be had
            (reader := threading.Thread(target=read, name="arguments", daemon=True)).start()
            reader.join(ARGUMENTS_DEADLINE)
    return [
        replace(g, clients=completed(g.clients), other_processes=completed(g.other_processes))
        for g in groups
    ]


def _cluster_reader(
    settings: ClusterSettings, name: str | None, node: str | None
) -> Callable[[], StatusDocument]:
    import asyncio

    from mps_agent.tools.cluster.history import read_events
    from mps_agent.tools.cluster.view import Cluster

    async def read() -> StatusDocument:
        cluster = Cluster(settings)
        view = await cluster.look(name, node)
        if node and not view.groups:
            raise UsageError(f"there is no group on node {node}", "`kubectl mps status` lists all.")
        if name is None:
            # Under KAI, a node has no group until one of its GPUs is shared.
            is_idle = view.nodes and not (view.groups or view.problems)
            totals = Totals(len(view.nodes), {}, 0, 0, 0) if is_idle else None
            return StatusDocument(VERSION, view.groups, problems=view.problems, totals=totals)
        (group,) = view.groups
        # A node that has just failed to answer is not waited for a second time.
        answered = group.node and not any(problem.nodes for problem in view.problems)
        queries = {str(group.node): {"group": group.name}} if answered else {}
        found, problems = await read_events(cluster, view.install, queries)
        return StatusDocument(VERSION, view.groups, found[-LAST_EVENTS:], view.problems + problems)

    # `asyncio.run` makes a repr of the whole result as it ends: slow, in a large cluster.
    loop = asyncio.new_event_loop()
    return lambda: loop.run_until_complete(read())


def _layout(look: StatusDocument) -> "RenderableType":
    from rich.console import Group

    from mps_agent.cli import tables

    if look.problems is not None:
        from mps_agent.cli import cluster_table

        if look.events is None:
            shown = cluster_table.overview(look.groups, look.problems)
        else:
            shown = cluster_table.detail(look.groups[0], look.problems)
    else:
        shown = (tables.overview if look.events is None else tables.detail)(look.groups)
    lines = ["", "Last events:", *map(event_line, look.events)] if look.events else []
    lines += ["", str(look.totals)] if look.totals else []
    return Group(shown, *map(tables.text, lines))


def _watch(
    read: Callable[[], T], view: Callable[[T], "RenderableType"] | None, interval: float
) -> NoReturn:
    if view:
        from mps_agent.cli.tables import keep_showing

        keep_showing(lambda: view(read()), interval)
    while True:
        print(msgspec.json.encode(read()).decode(), flush=True)
        time.sleep(interval)
