"""Holds each booking against its use, and decides who gives way. It does no I/O.

MPS limits each process, so a pod's total can exceed its share. As the kubelet does, we tolerate an
excess while it harms nobody, and end it when it does.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct

from mps_agent.model.codes import Code, Reason, ViolationKind
from mps_agent.model.status import ClientStatus, Violation, total
from mps_agent.model.text import count, listing
from mps_agent.supervisor.accounting import Account, TenantUsage
from mps_agent.supervisor.desired import Desired

# NVML may count a process's context beside its limit, so this much is no sign of an excess.
SLACK_MIB = 512
FULL_BELOW_MIB = 512  # of free memory, with which hardly any allocation or context succeeds


class Holding(Struct, frozen=True):
    """One booking with what its processes use. Under DRA, pods can share one."""

    request_mib: int
    limit_mib: int
    used_mib: int
    processes: int = 1  # in use, and at most as many as it has divided its share among
    mps: bool = True  # a pod that never asked for MPS is never made to give way
    is_leaving: bool = False
    waits_to_start: bool = False

    @property
    def taken_mib(self) -> int:
        """What it holds beyond its request."""
        return self._beyond(self.request_mib)

    @property
    def excess_mib(self) -> int:
        return self._beyond(self.limit_mib)

    @property
    def owed_mib(self) -> int:
        """What it has booked, and does not use yet."""
        return 0 if self.is_leaving else max(0, self.request_mib - self.used_mib)

    def _beyond(self, mib: int) -> int:
        more = self.used_mib - mib
        return more if more > SLACK_MIB * self.processes else 0


class Pressure(Struct, frozen=True):
    """What is missing of the booked memory, and why. Holdings are named by position."""

    shortfall_mib: int = 0
    over_limit: tuple[int, ...] = ()  # these give way, the furthest above its limit first
    borrowers: tuple[int, ...] = ()  # these are within their limits, the furthest above first
    is_needed: bool = False  # so that the borrowers give way too


def pressure(holdings: Sequence[Holding], usable_mib: int, others_mib: int) -> Pressure:
    """Judge a GPU, on which the processes of no holding have `others_mib`.

    Requests that add up to more than the GPU are nobody's excess, and count for nothing here.
    """
    owed = [each for each in holdings if each.owed_mib]
    takers = [n for n, each in enumerate(holdings) if each.mps and each.taken_mib]
    if not (takers or any(each.mps for each in owed)):
        return Pressure()
    taken = sum(each.taken_mib for each in holdings) + (others_mib if others_mib > SLACK_MIB else 0)
    within_requests = sum(min(each.used_mib, each.request_mib) for each in holdings)
    owed_mib = sum(each.owed_mib for each in owed)
    shortfall = min(within_requests + owed_mib + taken - usable_mib, taken, owed_mib)
    if shortfall <= 0:
        return Pressure()

    over_limit = [n for n in takers if holdings[n].excess_mib]
    borrowers = [n for n in takers if not holdings[n].excess_mib]
    free = usable_mib - others_mib - sum(each.used_mib for each in holdings)
    return Pressure(
        shortfall,
        tuple(sorted(over_limit, key=lambda n: -holdings[n].excess_mib)),
        tuple(sorted(borrowers, key=lambda n: -holdings[n].taken_mib)),
        is_needed=free < FULL_BELOW_MIB or any(each.waits_to_start for each in owed),
    )


Sharers = Sequence[TenantUsage]  # those that have one booking, which under DRA can be several


class Shortage(Struct, frozen=True):
    """Why the free memory does not cover what is booked."""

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
