"""Lays out what `kubectl mps` shows, in columns as kubectl does.

It pads the overview itself, because rich's own tables take seconds for thousands of rows.
"""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace
from rich.console import Group, RenderableType
from rich.segment import Segment, Segments
from rich.style import Style

from mps_agent.cli import tables
from mps_agent.model.fleet import Capacity, ModelCapacity
from mps_agent.model.limits import Limits
from mps_agent.model.status import GroupStatus, State, booked_mib, total
from mps_agent.model.text import count, listing, plain
from mps_agent.node.client import Problem
from mps_agent.node.replies import Offers
from mps_agent.tools.cluster.namespace import NamespaceView

HEADINGS = ("NODE", "GROUP", "STATE", "GPU", "MPS", "PODS", "SHARES", "USED", "SM", "VERSION")


def overview(groups: Sequence[GroupStatus], problems: Sequence[Problem]) -> RenderableType:
    rows = [HEADINGS, *([plain(cell, 70) for cell in _row(group)] for group in groups)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    styles = ["bold", *(g.state is not State.READY and tables.colour(g.state) for g in groups)]
    segments = []
    for row, style in zip(rows, styles, strict=True):
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        segments += [Segment(line.rstrip(), Style.parse(style) if style else None), Segment.line()]
    return tables.with_notes(Segments(segments), list(_notes(groups, problems)))


def detail(group: GroupStatus, problems: Sequence[Problem]) -> RenderableType:
    """Show one group as on its node, or as far as it is known without the node's status."""
    if group.updated_at is not None:
        return tables.with_notes(tables.detail([group]), [*map(str, problems), *_outdated([group])])
    pods = listing((f"{each.namespace}/{each.name}" for each in group.tenants), 60)
    lines = [f"Its pods are {pods}."] if pods else []
    return Group(overview([group], problems), *map(tables.text, lines))


def _row(group: GroupStatus) -> Sequence[str]:
    """Return a group's cells. What is not known just now is `?`, never an old figure."""
    tenants = group.tenants
    supervised = bool(group.live) and group.state is not State.UNSUPERVISED
    listed = bool(group.reservation or (supervised and group.tenants_known))
    processes = [*group.clients, *group.other_processes]
    measured = supervised and group.usage_known
    shares = str(booked_mib(tenants)) if listed else "?"
    used = group.used_mib if measured else None
    sm = total(each.sm_percent for each in processes) if measured else None
    return (
        group.node or "-",
        group.name or "*",
        group.state,
        group.gpu.name or "?",
        _mps_pods(group, measured) if listed else "?",
        str(len(tenants)) if listed else "?",
        f"{shares}/{group.gpu.memory_mib}M" if group.gpu.memory_mib else "?",
        "?" if used is None else f"{used}M",
        "?" if sm is None else f"{sm}%",
        (group.agent_version or "-") + (f" (old {group.outdated})" if group.outdated else ""),
    )


def _mps_pods(group: GroupStatus, measured: bool) -> str:
    """Count the pods that are seen to use MPS, and those that have no process on the GPU."""
    seen = [tables.uses_mps(tenant, group) for tenant in group.tenants]
    others = "unused" if measured else "unknown"
    return str(seen.count(True)) + (f" ({seen.count(None)} {others})" if None in seen else "")


def _notes(groups: Sequence[GroupStatus], problems: Sequence[Problem]) -> Iterator[str]:
    yield from map(str, problems)
    # A node's problem is said once, and not again for each of its groups.
    said = {(problem.code, node) for problem in problems for node in problem.nodes}
    yield from tables.notes(
        [replace(g, reason="") if (g.reason_code, g.node) in said else g for g in groups]
    )
    yield from _outdated(groups)


def _outdated(groups: Sequence[GroupStatus]) -> Iterator[str]:
    if pods := sorted({f"{g.agent_pod} (old {g.outdated})" for g in groups if g.outdated}):
        yield f"`kubectl mps renew` replaces outdated agents, such as {listing(pods, 3)}."


def of_namespace(view: NamespaceView) -> RenderableType:
    """Show each pod's share, with its violations below the table."""
    lines = list(view.notes)
    rows = []
    for pod in view.pods:
        share = pod.share or Limits()
        use = tables.bar(pod.memory_mib, share.memory_mib) if share.memory_mib else "?"
        threads, sm = tables.percent(share.thread_percentage), tables.percent(pod.sm_percent)
        rows.append((pod.name, pod.phase, pod.node, pod.asked, use, threads, sm))
        for each in filter(None, [*pod.violations, pod.at_limit]):
            when = f" (reported at {each.reported_at})" if each.reported_at else ""
            lines.append(f"{pod.name}: {each.kind}{when}: {each.message}")
    grid: RenderableType = tables.text(f"No pod in namespace {view.namespace} asks for a share.")
    if rows:
        grid = tables.table(("POD", "STATUS", "NODE", "ASKED", "MEMORY", "THREADS", "SM"), rows)
    return tables.with_notes(grid, lines)


def of_offers(found: Offers) -> RenderableType:
    rows = ((each.model, tables.size(each.memory_mib), each.ask_by) for each in found.offers)
    notes = [f"{count(found.silent_nodes, 'node')} did not answer."] if found.silent_nodes else []
    return tables.with_notes(tables.table(("MODEL", "LARGEST SHARE", "ASK BY"), rows), notes)


def of_capacity(found: Capacity, problems: Sequence[Problem]) -> RenderableType:
    def part(mib: int | None, whole: int = 0) -> str:
        if mib is None:
            return "?"
        return f"{mib / 1024:.1f}G" + (f" ({mib / whole:.0%})" if whole else "")

    def of_model(model: ModelCapacity) -> Sequence[object]:
        parts = (part(mib, model.total_mib) for mib in (model.booked_mib, model.used_mib))
        return model.model, model.gpus, part(model.total_mib), *parts, model.gpus_needed

    models = found.models
    whole = ModelCapacity(
        "all",
        sum(each.gpus for each in models),
        sum(each.total_mib for each in models),
        sum(each.booked_mib for each in models),
        total(each.used_mib for each in models),
        sum(each.gpus_needed for each in models),
    )
    headings = "MODEL", "GPUS", "TOTAL", "BOOKED", "USED", "WOULD FIT ON"
    by_model = tables.table(headings, map(of_model, [*models, whole]))
    rows = (
        (n.namespace, n.pods, part(n.booked_mib, whole.total_mib), part(n.used_mib, n.booked_mib))
        for n in found.namespaces
    )
    by_namespace = tables.table(("NAMESPACE", "PODS", "BOOKED", "USED OF BOOKED"), rows)
    notes = list(map(str, problems))
    if found.unknown:
        notes.append(f"Left out, since their pods are not known now: {listing(found.unknown)}.")
    return tables.with_notes(Group(by_model, tables.text(""), by_namespace), notes)
