"""This module decides who gives way when a pod's request is not there for it. It does no I/O.

MPS limits each process, so a pod's total can exceed its share. As the kubelet does, we tolerate an
excess while it harms nobody, and end it when it does.
"""

from collections.abc import Sequence

from msgspec import Struct

# NVML may count a process's context beside its limit, so this much is no sign of an excess.
SLACK_MIB = 512
FULL_BELOW_MIB = 512  # of free memory, with which hardly any allocation or context succeeds


class Holding(Struct, frozen=True):
    """A holding is one booking with what its processes use. Under DRA, pods can share one."""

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
    """This says what is missing of the booked memory, and why. Holdings are named by position."""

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
