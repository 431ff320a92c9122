"""Lays out and prints status. Every cell is `Text`, so none is read as markup."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NoReturn

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from mps_agent.model.errors import AgentError
from mps_agent.model.status import (
    ClientStatus,
    GroupStatus,
    Proof,
    State,
    TenantStatus,
    Verdict,
    total,
)
from mps_agent.model.text import count, duration, plain

if TYPE_CHECKING:
    from mps_agent.tools.doctor.findings import Diagnosis

_COLOURS = {State.READY: "green", State.DOWN: "bold red", State.UNSUPERVISED: "bold red"}
_IDLE = (State.STOPPED, State.UNSUPERVISED)
# These columns give way on a narrow screen.
_FOLDING = ("GROUP", "GPU", "NODE", "TENANT", "POD", "ASKED", "OWNER", "USER", "NOTE", "COMMAND")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        grid.add_column(heading, overflow="fold", no_wrap=heading not in _FOLDING)
    for row in rows:
        grid.add_row(*(c if isinstance(c, Text) else text("-" if c is None else c) for c in row))
    return grid


def text(value: object, style: str = "") -> Text:
    return Text(plain(str(value)), style)


def lines(texts: Iterable[str]) -> RenderableType:
    return Group(*map(text, texts))


def with_notes(content: RenderableType, notes: Sequence[str]) -> RenderableType:
    return Group(content, lines(["", *notes])) if notes else content


def size(mib: int | None) -> str | None:
    return None if mib is None else f"{mib}M"


def _limits(group: GroupStatus) -> list[str | None]:
    """Return the limits in force, with a `?` where they could not be read back of late."""
    cells = [size(group.limits.memory_mib), percent(group.limits.thread_percentage)]
    old = group.limits_unverified_for or group.state is State.UNSUPERVISED
    return [f"{cell}?" if cell and old else cell for cell in cells]


def colour(state: State) -> str:
    return _COLOURS.get(state, "yellow")


def _state(group: GroupStatus) -> Text:
    return text(group.state, colour(group.state))


def overview(groups: Sequence[GroupStatus]) -> RenderableType:
    """Show the groups, and on a host who uses what."""
    users = [row for group in groups if group.tenants_known is None for row in _users(group)]
    if not users:
        return _groups(groups)
    return Group(_groups(groups), Text(), table(("GROUP", "USER", "BOOKED", "USED", "NOTE"), users))


def _users(group: GroupStatus) -> Iterable[Sequence[object]]:
    """Yield a row for each user that has booked this GPU, waits for it or uses it."""
    if group.state is State.UNSUPERVISED:
        return
    booker = {each.id: each.user for each in group.bookings}
    processes = defaultdict(list)
    for process in (*group.clients, *group.other_processes):
        processes[booker.get(process.booking or "") or _owner(process) or "?"].append(process)
    for user in dict.fromkeys([*booker.values(), *processes]):
        own = [each for each in group.bookings if each.user == user]
        booked = sum(each.memory_mib for each in own if not each.waits)
        outside = [each for each in processes[user] if each in group.other_processes]
        outside_mib = size(total(each.memory_mib for each in outside)) or "some"
        waiting = sum(each.waits for each in own)
        remarks = [f"{outside_mib} outside MPS"] if outside else []
        remarks += [f"{count(waiting, 'job')} waiting"] if waiting else []
        used = total(each.memory_mib for each in processes[user]) if group.usage_known else None
        yield group.name, user, size(booked or None), size(used) or "?", ", ".join(remarks)


def _groups(groups: Sequence[GroupStatus]) -> RenderableType:
    headings = ["GROUP", "STATE", "GPU", "MEMORY", "THREADS", "CLIENTS", "RESTARTS"]
    rows: list[list[object]] = [
        [g.full_name, _state(g), g.gpu.name, *_limits(g), len(g.clients), g.restarts]
        for g in groups
    ]
    if any(group.tenants_known is not None for group in groups):
        headings.insert(-2, "PODS")
        for row, group in zip(rows, groups, strict=True):
            row.insert(-2, len(group.tenants))
    elif any(group.bookings or group.used_mib for group in groups):
        headings += ["BOOKED", "USED"]
        for row, group in zip(rows, groups, strict=True):
            booked = sum(each.memory_mib for each in group.bookings if not each.waits)
            is_known = group.state is not State.UNSUPERVISED
            row += [size(booked), bar(group.used_mib, group.gpu.memory_mib)] if is_known else "??"
    return with_notes(table(headings, rows), notes(groups))


def notes(groups: Sequence[GroupStatus]) -> list[str]:
    """Return what a row cannot say, as lines to put below the table."""
    lines = [f"{group.full_name}: {note}" for group in groups for note in _notes(group)]
    if any(group.simulated for group in groups):
        lines.append("Simulated GPUs are in use: nothing real is limited on them.")
    return lines


def _notes(group: GroupStatus) -> Iterable[str]:
    if group.reason:
        yield group.explanation
    if seconds := group.limits_unverified_for:
        yield f"limits were last read back {duration(seconds)} ago, and may have changed"
    if group.limits != group.wanted_limits and group.state not in _IDLE:
        yield f"wanted, but not in force: {group.wanted_limits}"
    if group.proof and group.proof.verdict == Verdict.UNPROVED and group.state is State.READY:
        yield _proof(group.proof)
    if group.fixed_limits and group.tenants_known is not None:
        yield (
            "this driver's live servers refuse new limits, so the ceiling is the whole GPU, and "
            "only each pod's own variables limit it"
        )
    if group.configured_limits is not None:
        yield f"limits were set by hand; configured: {group.configured_limits}"
    if group.draining and group.state is not State.UNSUPERVISED:
        yield "a restart or stop is waiting for the clients; `exec` and new pods are held"
    if group.closed:
        yield f"closed to KAI's scheduler, since {group.closed}"
    for why in group.skipped_gpus:
        yield f"its agent skips a GPU: {why}"
    if group.pending:
        yield group.pending
    if group.staying and group.state is not State.UNSUPERVISED:
        who = group.replaced_pod or "its agent"
        yield f"{who} serves on after SIGTERM: {group.staying.message}"
    elif group.replaced_pod and group.state is not State.UNSUPERVISED:
        yield (
            f"the replaced pod {group.replaced_pod} supervises it until the new pod has started"
            if group.awaits_successor
            else f"its daemon runs in the replaced pod {group.replaced_pod} until the GPU is idle"
        )
    if group.lacks_headroom and group.state is not State.UNSUPERVISED:
        yield (
            f"the pods' requests exceed the {group.gpu.usable_mib} MiB that the driver leaves "
            f"by {group.shortfall_mib} MiB; `headroom: auto` makes shares fit"
        )
    if group.tenants_known is False and group.state is not State.UNSUPERVISED:
        yield "tenants are unknown (see the agent's log), so the ceiling does not follow them"
    for violation in group.present_violations:
        yield f"{violation.kind}: {violation} {violation.action or ''}".strip()


def _proof(proof: Proof) -> str:
    when = (
        f" on driver {proof.driver_version or '?'} at {proof.at:%Y-%m-%d %H:%M} UTC"
        if proof.at
        else ""
    )
    return f"limits are {proof.verdict}{when}: {proof.detail}"


def bar(used: int | None, limit: int | None) -> Text:
    """Draw use against its limit, in ASCII, which every terminal and bug report can show."""
    if used is None or not limit:
        return text(f"{size(used) or '?'} of {size(limit) or '-'}")
    filled = max(0, min(10, math.ceil(10 * used / limit)))
    gauge = text(f"[{'#' * filled:.<10}]", "red" if used > limit else "green")
    return gauge + text(f" {used}/{limit}M")


def percent(value: int | None) -> str | None:
    return None if value is None else f"{value}%"


def uses_mps(tenant: TenantStatus, group: GroupStatus) -> bool | None:
    """Say whether a tenant is seen to use MPS just now. None is unknown."""
    if not tenant.mps:
        return False
    is_old_news = group.state is State.UNSUPERVISED and tenant.mps_observed
    return None if is_old_news else tenant.mps_observed


def _tenants(group: GroupStatus) -> Table:
    """List each tenant's use against its limit, and the requests if any tenant may burst."""
    tenants = group.tenants
    headings = ["TENANT", "MPS", "MEMORY", "SM", "THREADS"]
    rows: list[list[object]] = [
        [
            "/".join(filter(None, [t.namespace, t.name, t.container])),
            {True: "yes", False: "no", None: "?"}[uses_mps(t, group)],
            bar(t.memory_mib, t.share.memory_mib),
            percent(t.sm_percent),
            percent(t.share.thread_percentage if t.mps else None),
        ]
        for t in tenants
    ]
    if any(tenant.booked_mib != tenant.share.memory_mib for tenant in tenants):
        headings.insert(3, "REQUEST")
        for row, tenant in zip(rows, tenants, strict=True):
            row.insert(3, size(tenant.booked_mib))
    return table(headings, rows)


def _memory_limit(group: GroupStatus, process: ClientStatus, through_mps: bool) -> int | None:
    """Return the limit to show a process's use against: its own share, where that is known."""
    shares = (
        t.share.memory_mib and t.share.memory_mib // max(1, t.processes)
        for t in group.tenants
        if (t.namespace, t.name) == (process.namespace, process.pod)
        if t.container in (None, process.container)
    )
    ceiling = group.limits.memory_mib if through_mps else None
    limit = next(shares, ceiling) or group.gpu.memory_mib
    if not (through_mps and process.share_mib):
        return limit
    # A client that holds more than today's ceiling connected while that was higher.
    if limit is None or (not process.pod and (process.memory_mib or 0) > limit):
        return process.share_mib
    return min(limit, process.share_mib)


def _owner(process: ClientStatus) -> str | None:
    if process.pod:
        return "/".join(filter(None, [process.pod, process.container]))
    place = f"container {process.container}" if process.container else process.unit
    return f"{process.user} in {place}" if place else process.user


def detail(groups: Sequence[GroupStatus]) -> RenderableType:
    (group,) = groups
    daemon = f"daemon {group.daemon_pid or '-'}"
    servers = "".join(f", server {server.pid} {server.state}" for server in group.servers)
    usable = f"{size(group.gpu.usable_mib)} usable, " if group.gpu.usable_mib else ""
    parts = [
        overview(groups),
        Text(),
        text(f"{group.gpu.uuid or 'GPU unknown'}: {usable}{daemon}{servers}"),
    ]
    if group.proof and group.proof.verdict == Verdict.PROVED:
        parts.append(text(_proof(group.proof)))
    if group.tenants:
        parts += [Text(), _tenants(group)]

    def row(process: ClientStatus, through_mps: bool) -> Sequence[object]:
        return (
            process.pid,
            "yes" if through_mps else "no",
            bar(process.memory_mib, _memory_limit(group, process, through_mps)),
            percent(process.sm_percent),
            _owner(process),
            process.command and plain(process.command, 60),
        )

    processes = [row(p, True) for p in group.clients] + [
        row(p, False) for p in group.other_processes
    ]
    if processes:
        parts += [Text(), table(("PID", "MPS", "MEMORY", "SM", "OWNER", "COMMAND"), processes)]
    return Group(*parts)


def diagnosis(report: "Diagnosis") -> RenderableType:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for each in report.findings:
        about = f"{each.group}: " if each.group else ""
        severity = text(each.severity, "bold red" if each.severity == "error" else "yellow")
        grid.add_row(severity, text(f"{about}{each.message} [{each.id}]"))
        grid.add_row(Text(), text(f"Cure: {each.cure}", "dim"))
    summary = text(report.summary, "bold")
    return Group(grid, Text(), summary) if report.findings else summary


def show(content: RenderableType) -> None:
    console = Console(highlight=False)
    if console.is_terminal:
        console.print(content, crop=False)
    else:
        print(_piped(content))


def keep_showing(content: Callable[[], RenderableType], interval: float) -> NoReturn:
    """Redraw in place on a terminal, and print again at each change in a pipe."""
    from rich.live import Live

    console = Console(highlight=False)
    last = ""
    with Live(console=console, auto_refresh=False, redirect_stdout=False) as live:
        while True:
            try:
                now = content()
            except AgentError as error:
                now = Text(plain(str(error)))
            clock = time.strftime("%Y-%m-%d %H:%M:%S")
            if console.is_terminal and not console.is_dumb_terminal:
                live.update(Group(Text(clock, "dim"), now), refresh=True)
            elif (text := _piped(now)) != last:
                print(f"{clock}\n{text}\n", flush=True)
                last = text
            time.sleep(interval)


def _piped(content: RenderableType) -> str:
    console = Console(highlight=False, width=10_000)
    with console.capture() as captured:
        console.print(content)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())
