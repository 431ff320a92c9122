"""Decides which of a host's GPUs has room for a job. It does no I/O.

Jobs get a GPU in the order of their arrival. One that has to wait holds up the later jobs for the
same GPUs, so that small jobs cannot starve a large one. One that waits only for its owner's
allowance holds up nobody else.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct

from mps_agent.model.status import BookingRules, ClientStatus, HostBooking
from mps_agent.model.text import count, listing

Wish = Mapping[str, HostBooking]  # one job's booking on each GPU that it could take, by group


class Room(Struct, frozen=True):
    """One GPU, with all that has a claim on its memory."""

    size_mib: int
    rules: BookingRules
    bookings: Sequence[HostBooking] = ()
    processes: Collection[ClientStatus] = ()

    @property
    def free_mib(self) -> int:
        """A booking takes at least what it has booked, and any other process at least its share."""
        booked = {each.id: each.memory_mib for each in self.bookings if not each.waits}
        used: Counter[str] = Counter()
        unbooked = 0
        for process in self.processes:
            if process.booking and process.booking in booked:
                used[process.booking] += process.memory_mib or 0
            else:
                unbooked += max(process.memory_mib or 0, process.share_mib or 0)
        taken = unbooked + sum(max(mib, used[id]) for id, mib in booked.items())
        return int(self.size_mib * self.rules.factor) - taken


class Ledger:
    """A ledger has the host's memory as it will be once the earlier jobs have had their turn."""

    def __init__(self, rooms: Mapping[str, Room], before: int) -> None:
        self._rules = {name: room.rules for name, room in rooms.items()}
        self._free = {name: room.free_mib for name, room in rooms.items()}
        self._booked: Counter[int] = Counter()  # by uid
        self._ahead: Counter[str] = Counter()  # the jobs that wait for each GPU
        self._at_allowance: set[int] = set()
        queue: dict[int, dict[str, HostBooking]] = defaultdict(dict)
        for name, room in rooms.items():
            for each in room.bookings:
                if not each.waits:
                    self._booked[each.uid] += each.memory_mib
                elif each.memory_mib and each.number < before:
                    queue[each.number][name] = each
        for number in sorted(queue):
            self._give_turn(queue[number])

    def choose(self, wish: Wish) -> str | None:
        """Return the emptiest GPU that the job may take now, since jobs also share its threads."""
        possible = [
            name
            for name in self._allowed(wish)
            if not (mib := wish[name].memory_mib)
            or (mib <= self._free[name] and not self._ahead[name])
        ]
        return max(possible, key=self._free.__getitem__, default=None)

    def obstacle(self, wish: Wish) -> str:
        """Say why `choose` finds nothing."""
        name, job = min(wish.items(), key=lambda item: item[1].memory_mib)
        if not (allowed := self._allowed(wish)):
            most = self._rules[name].allowance_of(job)
            earlier = ", and has an earlier job waiting" if job.uid in self._at_allowance else ""
            return (
                f"{job.user} has booked {self._booked[job.uid]} of the {most} MiB that this host "
                f"allows them{earlier}, and this job needs {job.memory_mib}"
            )
        places = (
            f"{each} has {max(0, self._free[each])} MiB free"
            + (f" with {count(self._ahead[each], 'job')} waiting" if self._ahead[each] else "")
            for each in allowed
        )
        return f"there is no room for {job.memory_mib} MiB: {listing(places, 16)}"

    def _allowed(self, wish: Wish) -> list[str]:
        def is_within_allowance(job: HostBooking, rules: BookingRules) -> bool:
            most = rules.allowance_of(job)
            if most is None or not job.memory_mib:
                return True
            is_first = job.uid not in self._at_allowance
            return is_first and self._booked[job.uid] + job.memory_mib <= most

        return [name for name, job in wish.items() if is_within_allowance(job, self._rules[name])]

    def _give_turn(self, wish: Wish) -> None:
        if name := self.choose(wish):
            self._free[name] -= wish[name].memory_mib
            self._booked[wish[name].uid] += wish[name].memory_mib
        elif allowed := self._allowed(wish):
            self._ahead.update(allowed)
        else:
            self._at_allowance.update(job.uid for job in wish.values())
