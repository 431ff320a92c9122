"""Status for people. Every cell is `Text`, so that nobody's text is read as markup."""

from collections.abc import Iterable, Sequence

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from mps_agent.groups.status import GroupStatus, State
from mps_agent.limits import Limits
from mps_agent.text import plain

_COLOURS = {State.READY: "green", State.DOWN: "bold red", State.UNSUPERVISED: "bold red"}


def show(content: RenderableType) -> None:
    console = Console(highlight=False)
    if console.is_terminal:
        console.print(content)
        return
    console.width = 10_000  # in a pipe, one row is one line
    with console.capture() as captured:
        console.print(content)
    for line in captured.get().splitlines():
        print(line.rstrip())


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        grid.add_column(heading, overflow="fold")
    for row in rows:
        grid.add_row(*(c if isinstance(c, Text) else _text("-" if c is None else c) for c in row))
    return grid


def _text(value: object, style: str = "") -> Text:
    return Text(plain(str(value)), style)


def size(mib: int | None) -> str | None:
    return None if mib is None else f"{mib}M"


def _limits(limits: Limits) -> tuple[str | None, str | None]:
    threads = limits.thread_percentage
    return size(limits.memory_mib), None if threads is None else f"{threads}%"


def _state(group: GroupStatus) -> Text:
    return _text(group.state, _COLOURS.get(group.state, "yellow"))


def overview(groups: Sequence[GroupStatus]) -> RenderableType:
    headings = ["GROUP", "STATE", "GPU", "MEMORY", "THREADS", "CLIENTS", "RESTARTS"]
    rows: list[list[object]] = [
        [g.name, _state(g), g.gpu.name, *_limits(g.limits), len(g.clients), g.restarts]
        for g in groups
    ]
    if any(group.tenants_known is not None for group in groups):
        headings.insert(-2, "PODS")
        for row, group in zip(rows, groups, strict=True):
            row.insert(-2, len(group.tenants))
    return _with_notes(table(headings, rows), groups)


def _with_notes(grid: Table, groups: Sequence[GroupStatus]) -> RenderableType:
    notes = [_text(f"{group.name}: {note}") for group in groups for note in _notes(group)]
    if any(group.simulated for group in groups):
        notes.append(_text("Simulated GPUs are in use: nothing real is limited on them."))
    return Group(grid, *([Text(), *notes] if notes else []))


def _notes(group: GroupStatus) -> Iterable[str]:
    if group.reason:
        yield group.reason
    if group.limits != group.wanted_limits and group.state is not State.UNSUPERVISED:
        yield f"wanted, but not in force: {group.wanted_limits}"
    if group.tenants_known is False and group.state is not State.UNSUPERVISED:
        yield "tenants are unknown (see the agent's log), so the ceiling does not follow them"


def detail(groups: Sequence[GroupStatus]) -> RenderableType:
    (group,) = groups
    parts = [overview(groups)]
    if group.tenants:
        rows = [
            (f"{t.namespace}/{t.name}", "yes" if t.mps else "no", *_limits(t.share))
            for t in group.tenants
        ]
        parts += [Text(), table(("TENANT", "MPS", "MEMORY", "THREADS"), rows)]
    return Group(*parts)


def cluster(groups: Sequence[GroupStatus]) -> RenderableType:
    rows = [
        (g.node, g.name, _state(g), sum(t.mps for t in g.tenants), len(g.tenants), g.agent_version)
        for g in groups
    ]
    return _with_notes(table(("NODE", "GROUP", "STATE", "MPS", "PODS", "VERSION"), rows), groups)
