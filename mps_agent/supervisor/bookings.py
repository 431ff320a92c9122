"""This module holds each booking against its use, and says what follows. It does no I/O."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct

from mps_agent.model.reasons import Code, Reason
from mps_agent.model.status import ClientStatus, Violation, ViolationKind, total
from mps_agent.model.text import count, listing
from mps_agent.supervisor.accounting import Account, TenantUsage
from mps_agent.supervisor.desired import Desired
from mps_agent.supervisor.guarantee import Holding, Pressure, pressure

Sharers = Sequence[TenantUsage]  # those that have one booking, which under DRA can be several


class Shortage(Struct, frozen=True):
    """A shortage says why the free memory does not cover what is booked."""

    reason: Reason
    # Then new pods wait for that. Otherwise, they might wait for ever.
    a_pod_can_give_way: bool


def judge(account: Account, desired: Desired) -> tuple[list[Violation], Shortage | None]:
    by_booking = defaultdict(list)
    for number, use in enumerate(account.tenants):
        by_booking[use.tenant.claim or number].append(use)
    bookings: list[Sharers] = list(by_booking.values())
    holdings = list(map(_holding, bookings))
    strangers = [each for each in (*account.clients, *account.others) if not each.pod]
    found = Pressure()
    is_measured = all(p.memory_mib is not None for p in (*account.clients, *account.others))
    if account.known and is_measured and desired.tenancy and desired.tenancy.known:
        usable = desired.gpu.usable_mib or desired.gpu.whole_mib
        found = pressure(holdings, usable, _used(strangers))
    giving_way = [*found.over_limit, *(found.borrowers if found.is_needed else ())]
    violations = [
        violation
        for n, (sharers, holding) in enumerate(zip(bookings, holdings, strict=True))
        if holding.mps and (0 < holding.limit_mib < holding.used_mib or n in giving_way)
        for violation in _excess(sharers, holding, giving_way.index(n) if n in giving_way else None)
    ]
    return violations, _shortage(found)


def _processes(sharers: Sharers) -> list[ClientStatus]:
    return [process for each in sharers for process in each.clients + each.others]


def _used(processes: Sequence[ClientStatus]) -> int:
    return total(process.memory_mib for process in processes) or 0


def _holding(sharers: Sharers) -> Holding:
    tenants = [each.tenant for each in sharers]
    tenant = max(tenants, key=lambda each: each.mps)
    processes = _processes(sharers)
    return Holding(
        request_mib=tenant.booked_mib or 0,
        limit_mib=tenant.share.memory_mib or 0,
        used_mib=_used(processes),
        processes=max(1, min(len(processes), tenant.options.processes)),
        mps=tenant.mps and bool(tenant.share.memory_mib),
        is_leaving=all(each.leaving for each in tenants),
        waits_to_start=not processes and all(t.pending or not t.containers for t in tenants),
    )


def _excess(sharers: Sharers, holding: Holding, harm_rank: int | None) -> Iterator[Violation]:
    processes = _processes(sharers)
    used, number = holding.used_mib, len(processes)
    if used > holding.limit_mib and (harm_rank is None or holding.excess_mib):
        kind, what = ViolationKind.OVER_SHARE, f"over its share of {holding.limit_mib} MiB"
        cure = f"Ask for {used} MiB."
        if number > 1:
            cure = (
                f"MPS limits each process alone. Set `processes` to {number}, which gives each "
                f"{holding.limit_mib // number} MiB, or ask for {used} MiB."
            )
    else:
        kind, what = ViolationKind.BORROWED, f"above its request of {holding.request_mib} MiB"
        cure = f"Free that memory, or request {used} MiB."
    if harm_rank is not None:
        what += ". It takes memory that another pod has booked, and can be evicted for that"
    others = f" with {count(len(sharers) - 1, 'other pod')} of its claim" if sharers[1:] else ""
    for use in sharers:
        if pids := [process.pid for process in use.clients + use.others]:
            tenant = use.tenant
            message = (
                f"{tenant}{others} uses {used} MiB in {number} of the GPU's processes "
                f"(pid {listing(pids)}), {what}"
            )
            pod = tenant.namespace, tenant.name, tenant.uid
            yield Violation(kind.value, message, *pod, pids, cure=cure, harm_rank=harm_rank)


def _shortage(found: Pressure) -> Shortage | None:
    """Name no pod, since the reason also goes to other teams' pods that wait."""
    mib = found.shortfall_mib
    if found.over_limit:
        who = f"{count(len(found.over_limit), 'pod')} beyond the limit"
        return Shortage(Code.MEMORY_TAKEN.reason(mib, who), True)
    if found.borrowers:
        code = Code.MEMORY_TAKEN if found.is_needed else Code.MEMORY_BORROWED
        return Shortage(code.reason(mib, f"{count(len(found.borrowers), 'pod')} in a burst"), True)
    cure = "End those processes, or give their pods a larger share."
    who = "processes that have no MPS share"
    return Shortage(Code.MEMORY_TAKEN.reason(mib, who, cure=cure), False) if mib else None
