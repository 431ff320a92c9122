"""Plans the way from the groups that exist to those that are wanted. It does no I/O.

The first start, a reload, a hand-over, a crash and a late GPU all call `plan`. A directory stays
with its GPU's UUID throughout: a rename moves the directory, with everything in it.
"""

from collections.abc import Iterator, Mapping, Sequence
from enum import Enum

from msgspec import Struct


class Existing(Struct, frozen=True):
    """One directory under the root, and what still depends on it."""

    name: str
    uuid: str | None  # None if its files do not say
    foreign: bool = False  # another agent holds it, or it is no group's directory
    supervised: bool = False  # by this agent
    dropped: bool = False  # the configuration rules its GPU out, which is more than not finding it
    running: bool = False  # an earlier agent left a daemon or a server in it
    has_clients: bool = False  # or the agent cannot tell
    stopped: bool = False  # by an operator
    mounted: bool = False


class Obstacle(Enum):
    CLIENTS = "its clients have left"
    STOPPED = "it is started"
    # The container's next CUDA process would find no daemon or another GPU's, and run unlimited.
    MOUNTED = "no container has it mounted"
    NAME_TAKEN = "another GPU has given up that name"


class Retire(Struct, frozen=True):
    """End a supervised group's processes, and let go of its directory."""

    name: str


class Remove(Struct, frozen=True):
    """Delete a directory that nothing uses."""

    name: str


class Rename(Struct, frozen=True):
    """Give a directory that nothing uses another name."""

    name: str
    new_name: str


class Adopt(Struct, frozen=True):
    """Supervise a GPU in the directory that it has, with whatever still runs there."""

    uuid: str
    name: str


class Create(Struct, frozen=True):
    """Supervise a GPU that has no directory yet."""

    uuid: str
    name: str


class Wait(Struct, frozen=True):
    """Leave a GPU as it is for now. `new_name` is None for a group that is to be dropped."""

    uuid: str
    new_name: str | None
    obstacle: Obstacle

    def __str__(self) -> str:
        change = f"it becomes {self.new_name}" if self.new_name else "it is dropped"
        return f"{change} once {self.obstacle.value}"


Step = Retire | Remove | Rename | Adopt | Create | Wait


def plan(wanted: Mapping[str, str], existing: Sequence[Existing]) -> list[Step]:
    """Return the steps, in order, that harm no client. `wanted` maps UUIDs to groups' names."""
    homes = _homes(wanted, existing)
    targets = {each.name: _target(each, wanted, homes) for each in existing}
    obstacles = _obstacles(existing, targets)
    # This is where each directory is when the plan has been carried out. None is nowhere.
    ends = {name: name if name in obstacles else target for name, target in targets.items()}
    leaving = [each for each in existing if ends[each.name] != each.name]
    # A dropped group ends with its last client, though a mount may keep its directory.
    retiring = [
        each
        for each in existing
        if each.supervised and (each in leaving or not (targets[each.name] or each.has_clients))
    ]
    steps: list[Step] = [Retire(each.name) for each in retiring]
    steps += [Remove(each.name) for each in leaving if ends[each.name] is None]
    steps += _renames([(each, end) for each in leaving if (end := ends[each.name])])

    for uuid, home in homes.items():
        end = ends[home.name]
        kept = (home.supervised or home.running) and home not in (*leaving, *retiring)
        if end and (uuid in wanted or kept):
            if not (kept and home.supervised):
                steps.append(Adopt(uuid, end))
            if home.name in obstacles:
                steps.append(Wait(uuid, targets[home.name], obstacles[home.name]))
    # A foreign directory is not counted here, since its lock refuses with a better message.
    taken = {ends[each.name] for each in existing if each.uuid and not each.foreign}
    for uuid, name in wanted.items():
        if uuid not in homes:
            free = name not in taken
            steps.append(Create(uuid, name) if free else Wait(uuid, name, Obstacle.NAME_TAKEN))
    return steps


def out_of_place(wanted: Mapping[str, str], existing: Sequence[Existing]) -> list[str]:
    """Name the directories that should move or go. Only their clients and mounts matter."""
    homes = _homes(wanted, existing)
    return [each.name for each in existing if _target(each, wanted, homes) != each.name]


def _homes(wanted: Mapping[str, str], existing: Sequence[Existing]) -> dict[str, Existing]:
    """Choose each GPU's own directory. Older agents could leave one GPU several."""

    def claim(each: Existing) -> tuple[bool, ...]:
        has_its_name = wanted.get(each.uuid or "") == each.name
        return each.supervised, each.running, each.mounted or each.stopped, has_its_name

    by_claim = sorted(existing, key=claim)
    return {each.uuid: each for each in by_claim if each.uuid and not each.foreign}


def _target(each: Existing, wanted: Mapping[str, str], homes: Mapping[str, Existing]) -> str | None:
    """Return the name that a directory should have, or None if it should go."""
    claimant = next((uuid for uuid, name in wanted.items() if name == each.name), None)
    if each.foreign:
        return each.name
    if each.uuid is None:  # the kubelet makes such directories, and a new group can move in
        return None if claimant in homes else each.name
    if homes[each.uuid] is not each:
        return None
    if each.uuid in wanted:
        return wanted[each.uuid]
    if each.dropped:
        return None
    # Its GPU may come back. So its files are kept, under its UUID if its name is needed.
    return each.uuid if claimant else each.name


def _obstacles(
    existing: Sequence[Existing], targets: Mapping[str, str | None]
) -> dict[str, Obstacle]:
    """Say what holds each directory that should move or go, and cannot."""
    found = {}
    for each in existing:
        if targets[each.name] == each.name:
            continue
        if each.has_clients or each.running:  # only a supervisor can ask a daemon for its clients
            found[each.name] = Obstacle.CLIENTS
        elif each.stopped and targets[each.name] not in (None, each.uuid):
            found[each.name] = Obstacle.STOPPED  # its operator is about to `start` the old name
        elif each.mounted:
            found[each.name] = Obstacle.MOUNTED
    # A directory that stays holds up the one that needs its name, and so on down the chain.
    while True:
        staying = {name for name, target in targets.items() if target == name or name in found}
        held = [name for name in targets if name not in staying and targets[name] in staying]
        if not held:
            return found
        found |= dict.fromkeys(held, Obstacle.NAME_TAKEN)


def _renames(moves: Sequence[tuple[Existing, str]]) -> Iterator[Rename]:
    """Order the renames. A directory whose name is needed steps aside first, under its UUID."""
    needed = {new_name for _, new_name in moves}
    aside = {each.name: each.uuid for each, _ in moves if each.uuid and each.name in needed}
    yield from (Rename(name, uuid) for name, uuid in aside.items())
    for each, new_name in moves:
        if (name := aside.get(each.name, each.name)) != new_name:
            yield Rename(name, new_name)
