"""Finds, opens, renames and removes the groups' directories under one root."""

import contextlib
import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from mps_agent.linux import procfs
from mps_agent.linux.clock import clock
from mps_agent.linux.files import is_listening
from mps_agent.linux.keeper import LAST_END
from mps_agent.model.codes import Code
from mps_agent.model.errors import AgentError
from mps_agent.model.gpu import Binding, Setup
from mps_agent.model.paths import GroupPaths, fixed_limits_record, proof_record
from mps_agent.mps.daemon import Daemon
from mps_agent.mps.processes import find_leftovers
from mps_agent.mps.programs import Programs
from mps_agent.nvml.api import Gpus
from mps_agent.nvml.device import Device, abandoned_modes
from mps_agent.rundir.bookings import read_bookings
from mps_agent.rundir.directory import GroupDirectory, is_stopped, last_status
from mps_agent.rundir.history import move_history
from mps_agent.rundir.lock import GroupLock, is_locked
from mps_agent.rundir.marks import FixedLimits, KeptProof, Mark, reset_mark
from mps_agent.rundir.status import groups_under, read_binding, read_status, setup_from_status
from mps_agent.service.deadlines import in_thread
from mps_agent.service.logs import group_log
from mps_agent.supervisor.adapters import Parts
from mps_agent.supervisor.desired import Desired
from mps_agent.supervisor.incidents import was_interrupted
from mps_agent.supervisor.plan import Existing


class Backend(Struct, frozen=True):
    """NVML and the MPS programs: NVIDIA's, or the simulator's."""

    gpus: Gpus
    find_programs: Callable[[], Programs]


class Scope(Struct, frozen=True):
    """A scope says which of the directories under a root are this agent's.

    Several agents can share a root, and one must not take over another's groups after a crash.
    """

    root: Path
    source: str
    owner: str  # what tells this agent from others of its source, also over restarts
    simulated: bool
    # On a whole machine, this says whether the command line allows a GPU. It is None for an agent
    # that knows only its own GPU, and so has no numbers and no say over any other directory.
    covers: Callable[[Binding], bool] | None = None


class Root:
    """`adapters.Root` on Linux. `adjust` adds what the source gives each of its groups."""

    def __init__(
        self, scope: Scope, backend: Backend, adjust: Callable[[Desired], Desired] = lambda x: x
    ) -> None:
        self._scope = scope
        self._backend = backend
        self._adjust = adjust

    def survey(
        self, wanted: Mapping[str, str], supervised: Collection[str]
    ) -> list[tuple[Existing, Binding | None]]:
        """List the unsupervised directories that are ours or have a wanted name."""
        scope = self._scope
        began = clock()
        names = [paths.name for paths in groups_under(scope.root)]
        if scope.covers:
            names += [name for name in wanted.values() if os.path.lexists(scope.root / name)]
        others = (self._paths(name) for name in dict.fromkeys(names) if name not in supervised)
        return [found for paths in others if (found := self._examine(paths, wanted, began))]

    async def is_mounted(self, name: str) -> bool:
        """Say whether a container has a directory mounted, or may have."""
        with contextlib.suppress(OSError):
            return await in_thread(procfs.is_mounted, self._paths(name).directory)
        return True

    def remove(self, name: str) -> None:
        """Delete a directory. Raises AgentError or OSError."""
        with self._unused(name) as lock:
            lock.remove()

    def rename(self, name: str, new_name: str) -> None:
        """Move a directory and its history. Raises AgentError or OSError."""
        new = self._paths(new_name)
        with self._unused(name) as lock:
            if os.path.lexists(new.directory):
                raise AgentError(f"cannot rename {name}, since {new.directory} is in the way")
            # The history goes first. After a crash in between, the next agent renames again.
            move_history(lock.paths, new)
            lock.paths.directory.rename(new.directory)

    def as_left(self, name: str, setup: Setup) -> Desired:
        """Return a group as its last agent supervised it."""
        scope = self._scope
        left = Desired(name, setup.gpu, scope.source, scope.root, setup.settings, setup.limits)
        return self._adjust(replace(left, booking_rules=read_status(left.paths).booking_rules))

    def open(self, desired: Desired) -> Parts:
        """Return a group's adapters. Nothing is locked or written yet."""
        gpu = desired.gpu
        paths = desired.paths
        number = gpu.index if self._scope.covers else None
        binding = Binding(
            uuid=gpu.uuid, index=number, simulated=gpu.simulated, owner=self._scope.owner
        )
        bookings = functools.partial(read_bookings, paths.bookings)
        return Parts(
            Daemon(paths, gpu, self._backend.find_programs, desired.mounts),
            Device(self._backend.gpus, gpu.uuid, paths.root, group_log(paths.name), bookings),
            GroupDirectory(paths, binding, desired.mounts),
            reset_mark(paths.root, gpu),
            Mark(proof_record(paths.root, gpu.uuid), KeptProof),
            Mark(fixed_limits_record(paths.root), FixedLimits),
        )

    def _examine(
        self, paths: GroupPaths, wanted: Mapping[str, str], began: float
    ) -> tuple[Existing, Binding | None] | None:
        scope = self._scope
        in_the_way = bool(scope.covers) and paths.name in wanted.values()
        if paths.directory.is_symlink() or not paths.directory.is_dir() or is_locked(paths):
            return (Existing(paths.name, None, foreign=True), None) if in_the_way else None
        binding = read_binding(paths)
        status = read_status(paths)
        if binding is None:
            unbound = Existing(paths.name, None, running=is_listening(paths.control_socket))
            return (unbound, None) if in_the_way else None
        alike = (status.source or scope.source, binding.simulated) == (
            scope.source,
            scope.simulated,
        )
        owned = alike and binding.owner == scope.owner
        # Older agents recorded no owner.
        maybe_owned = alike and binding.owner is None and scope.covers and scope.covers(binding)
        needed = in_the_way or (alike and scope.covers and binding.uuid in wanted)
        if not (owned or maybe_owned or needed):
            return None
        running = _is_running(paths, binding, began)
        if not (running or needed or (owned and scope.covers)):
            return None
        if running and binding.owner is None:
            binding = replace(binding, setup=setup_from_status(paths, status, binding))
        stopped = is_stopped(paths, binding.uuid)
        return Existing(paths.name, binding.uuid, running=running, stopped=stopped), binding

    @contextlib.contextmanager
    def _unused(self, name: str) -> Iterator[GroupLock]:
        """Hold a directory, after a last look for a daemon that the plan could not know of."""
        paths = self._paths(name)
        with GroupLock(paths) as lock:
            left = find_leftovers(paths)
            if left.daemon or left.servers or is_listening(paths.control_socket):
                raise AgentError.of(Code.FOREIGN_DAEMON, paths.pipe)
            yield lock

    def _paths(self, name: str) -> GroupPaths:
        return GroupPaths(self._scope.root, name)


def _is_running(paths: GroupPaths, binding: Binding, began: float) -> bool:
    """Say whether the last agent left something for this one to take over."""
    left = find_leftovers(paths, began)
    if left.daemon or left.servers or binding.uuid in abandoned_modes(paths.root):
        return True
    # An agent that replaces another must also keep the groups that have no daemon just now.
    last = last_status(paths, binding.uuid) if LAST_END in os.environ else None
    return last is not None and was_interrupted(last)
