"""Status for people. Every cell is `Text`, so that nobody's text is read as markup."""

from collections.abc import Iterable, Sequence

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from mps_agent.groups.status import GroupStatus, State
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


def overview(groups: Sequence[GroupStatus]) -> RenderableType:
    rows = [
        (
            group.name,
            _text(group.state, _COLOURS.get(group.state, "yellow")),
            group.gpu.name,
            size(group.limits.memory_mib),
            group.limits.thread_percentage and f"{group.limits.thread_percentage}%",
            len(group.clients),
            group.restarts,
            group.daemon_pid,
        )
        for group in groups
    ]
    headings = ("GROUP", "STATE", "GPU", "MEMORY", "THREADS", "CLIENTS", "RESTARTS", "PID")
    notes = [_text(f"{group.name}: {note}") for group in groups for note in _notes(group)]
    if any(group.simulated for group in groups):
        notes.append(_text("Simulated GPUs are in use: nothing real is limited on them."))
    return Group(table(headings, rows), *([Text(), *notes] if notes else []))


def _notes(group: GroupStatus) -> Iterable[str]:
    if group.reason:
        yield group.reason
    if group.limits != group.wanted_limits and group.state is not State.UNSUPERVISED:
        yield f"wanted, but not in force: {group.wanted_limits}"
