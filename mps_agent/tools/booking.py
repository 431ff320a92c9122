"""Finds a job a GPU that has room, queues for one, and books it.

It asks no agent. Jobs take turns by a lock on the root directory, and read each other's bookings
from the kernel. Only the memory in use comes from the agent's status.
"""

import contextlib
import fcntl
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from mps_agent.linux import files, procfs
from mps_agent.linux.procfs import user_name
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.limits import BOOKING_VARIABLE
from mps_agent.model.paths import GroupPaths
from mps_agent.model.room import Ledger, Room
from mps_agent.model.status import BookingRules, ClientStatus, GroupStatus, HostBooking, State
from mps_agent.model.visibility import VISIBLE_VARIABLE, has_slurm_gpu
from mps_agent.rundir.bookings import LockTable, enter, entries, open_table
from mps_agent.rundir.status import read_all
from mps_agent.service.stderr import tell
from mps_agent.tools.exec import Ask, Caller, Grant, admit
from mps_agent.tools.polling import NotYet, poll

LOOK_INTERVAL = 0.2
TURN_DEADLINE = 30.0  # a turn takes a millisecond
Choice = Callable[[Sequence[GroupStatus]], GroupStatus]  # picks the group that the user has named


class Booker:
    """Books for one job. Without a `choice`, any GPU that the caller was given will do."""

    def __init__(self, root: Path, ask: Ask, env: Mapping[str, str], choice: Choice | None) -> None:
        self._root = root
        self._ask = ask
        self._env = env
        self._choice = choice
        self._user = user_name(os.geteuid())
        self._number: int | None = None
        self._tables: dict[str, LockTable] = {}  # they hold our place in the queue
        self._wait = 0.0
        self._said = ""
        self._id: str | None = None

    def book(self, wait: float = 0) -> Grant:
        """Return the job's share, which is booked while this process lives, or raise why not."""
        self._wait = wait
        grant = poll(self._attempt_aloud if wait else self._attempt, wait, LOOK_INTERVAL)
        if grant.warning:
            tell(grant.warning)
        return grant

    def hand_down(self) -> dict[str, str]:
        """Leave the booking to the command that this process becomes, and return its variable."""
        for table in self._tables.values():
            files.bequeath(table.fd)
        return {BOOKING_VARIABLE: self._id} if self._id else {}

    def _attempt_aloud(self) -> Grant:
        try:
            return self._attempt()
        except NotYet as error:
            if (gist := re.sub("[0-9]+", "", error.cause)) != self._said:  # figures keep changing
                self._said = gist
                tell(f"waiting, since {error.cause}.")
            raise

    def _attempt(self) -> Grant:
        groups = read_all(self._root)
        caller = Caller(self._root, groups, self._env)
        candidates = self._candidates(groups, caller)
        grants: dict[str, Grant] = {}
        refusals: list[AgentError] = []
        for group in candidates:
            paths = GroupPaths(self._root, group.name)
            try:
                grant = admit(paths, group, self._ask, caller.share_of(paths, group))
                self._refuse_beyond_allowance(grant, group)
                grants[group.name] = grant
            except AgentError as error:
                refusals.append(error)
        refusals.sort(key=lambda error: not isinstance(error, NotYet))  # hope comes first
        slurm_has_booked = has_slurm_gpu(self._env)
        if not grants and (slurm_has_booked or not isinstance(refusals[0], NotYet)):
            raise refusals[0]
        if slurm_has_booked:
            return next(iter(grants.values()))
        try:
            with self._turn():
                return self._take_room(groups, candidates, grants, refusals)
        except OSError as error:
            raise AgentError(f"cannot book in {self._root}: {error.strerror}.") from None

    def _candidates(self, groups: Sequence[GroupStatus], caller: Caller) -> list[GroupStatus]:
        # The agent may not have made the groups yet, as when both start at boot.
        if self._choice:
            try:
                return [self._choice(groups)]
            except UsageError as error:
                raise NotYet(error.cause, error.cure) if self._wait else error from None
        if given := [group for group in groups if caller.was_given(group)]:
            return sorted(given, key=lambda group: group.state is State.UNSUPERVISED)
        if not any(group.gpu.uuid for group in groups):
            raise NotYet(f"there is no group in {self._root}", "Start an agent, or check --root.")
        raise AgentError(
            "no group has a GPU that this process was given",
            f"Compare {VISIBLE_VARIABLE} and `nvidia-smi -L` with `mps-agent status`.",
        )

    def _refuse_beyond_allowance(self, grant: Grant, group: GroupStatus) -> None:
        me = self._booking(grant.booked_mib)
        most = (group.booking_rules or BookingRules()).allowance_of(me)
        if most is not None and me.memory_mib > most and not has_slurm_gpu(self._env):
            raise AgentError(
                f"{me.memory_mib} MiB is more than the {most} that this host allows {me.user}",
                "Ask for less, or ask its administrator for a larger `allowance`.",
            )

    def _booking(self, mib: int) -> HostBooking:
        return HostBooking(self._number or 0, os.geteuid(), os.getpid(), mib, True, self._user)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        def lock() -> None:
            try:
                fcntl.flock(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise NotYet(
                    f"another process keeps {self._root} locked", "`lslocks` names it."
                ) from None

        directory = os.open(self._root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            poll(lock, TURN_DEADLINE, 0.005)
            yield
        finally:
            os.close(directory)

    def _take_room(
        self,
        groups: Sequence[GroupStatus],
        candidates: Sequence[GroupStatus],
        grants: Mapping[str, Grant],
        refusals: Sequence[AgentError],
    ) -> Grant:
        """Book one of the grants, or join the queue for them and raise."""
        self._open_tables(groups)
        rooms = {group.name: _room(group, self._tables.get(group.name)) for group in groups}
        everyone = [(name, each) for name, room in rooms.items() for each in room.bookings]
        for name, each in everyone:
            if each.id == self._env.get(BOOKING_VARIABLE) and each.memory_mib and name in grants:
                self._id = each.id  # the job is a part of the one that has started it
                self._keep_only(None)
                return grants[name]
        numbers = {each.number for _, each in everyone}
        if self._number is None or self._number in numbers:  # our place went with its group
            self._number = 1 + max(numbers, default=0)
        wish = {
            name: self._booking(grant.booked_mib)
            for name, grant in grants.items()
            if name in self._tables or not grant.booked_mib
        }
        ledger = Ledger({name: _awake(room) for name, room in rooms.items()}, self._number)
        if chosen := ledger.choose(wish):
            self._keep_only(chosen)
            for table in self._tables.values():
                enter(table, replace(wish[chosen], waits=False))
                self._id = wish[chosen].id
            return grants[chosen]
        if self._wait:
            for name in self._tables.keys() & {group.name for group in candidates}:
                enter(self._tables[name], wish.get(name) or self._booking(0))
        if wish:
            raise NotYet(ledger.obstacle(wish), "Queue with `exec --wait`, or ask for less.")
        if grants:
            raise NotYet("the running agent takes no bookings", "Run `mps-agent hand-over`.")
        raise refusals[0]

    def _open_tables(self, groups: Sequence[GroupStatus]) -> None:
        """Open them anew at each turn, since a group may have been renamed or made again."""
        self._keep_only(None)
        for group in groups:
            with contextlib.suppress(FileNotFoundError):
                self._tables[group.name] = open_table(GroupPaths(self._root, group.name).bookings)

    def _keep_only(self, name: str | None) -> None:
        for other in self._tables.keys() - {name}:
            self._tables.pop(other or "").close()


def _room(group: GroupStatus, table: LockTable | None) -> Room:
    rules = group.booking_rules or BookingRules()
    return Room(group.gpu.memory_mib or 0, rules, entries(table) if table else [], _present(group))


def _awake(room: Room) -> Room:
    """Leave out a job that was suspended while it waited, or it would hold up the queue."""
    awake = [each for each in room.bookings if not (each.waits and procfs.is_suspended(each.pid))]
    return replace(room, bookings=awake)


def _present(group: GroupStatus) -> list[ClientStatus]:
    """Return a GPU's processes. A status is up to 2 s old, so some may have exited since."""
    others = [replace(each, share_mib=None) for each in group.other_processes]  # it binds only MPS
    processes = [*group.clients, *others]
    if not (group.agent_pid and procfs.identify(group.agent_pid)):
        return processes  # /proc hides other users' processes from us
    return [
        each
        for each in processes
        if each.started is None or procfs.Identity(each.pid, each.started).is_running()
    ]
