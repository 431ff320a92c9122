"""`mps-agent reap` ends what dead agents left, by the same proof that adoption needs."""

import os
from collections.abc import Callable
from pathlib import Path

from mps_agent.linux.files import is_listening
from mps_agent.linux.procfs import describe
from mps_agent.model.errors import AgentError
from mps_agent.model.gpu import Binding
from mps_agent.model.paths import GroupPaths
from mps_agent.model.text import count, listing
from mps_agent.mps.processes import (
    DaemonProcesses,
    ProcessRecord,
    find_leftovers,
    groups_with_processes,
)
from mps_agent.nvml.api import Gpus
from mps_agent.nvml.device import ComputeMode, abandoned_modes
from mps_agent.rundir.lock import GroupBusy, GroupLock, is_locked, reason_to_keep
from mps_agent.rundir.status import groups_under, read_binding
from mps_agent.service.deadlines import SingleFlight

USAGE_DEADLINE = 10.0
MODE_DEADLINE = 30.0


class _NeverOurs(Exception):
    """A daemon serves a directory in which no agent has ever run."""


class Reaper:
    def __init__(
        self,
        root: Path,
        gpus: Gpus,
        say: Callable[[str], None],
        dry_run: bool,
        force: bool,
        keep_directories: bool,
    ) -> None:
        self._root = root
        self._gpus = gpus
        self._print = say
        self._dry_run = dry_run
        self._force = force
        self._keep = keep_directories
        self._in_use: set[str | None] = set()  # GPUs whose compute mode must stay
        self._reaped: set[str | None] = set()
        self._said = False

    async def run(self, only: str | None = None) -> bool:
        """Reap one group or all, and return whether nothing is left that should have gone."""
        root = self._root
        done = True
        if os.geteuid() != 0 and root.exists() and root.stat().st_uid != os.geteuid():
            raise AgentError(f"only the agent's user may reap in {root}", "Use sudo.")
        known = [paths.name for paths in groups_under(root)]
        for name in [only] if only else dict.fromkeys([*known, *groups_with_processes(root)]):
            try:
                await self._reap(GroupPaths(root, name))
            except GroupBusy:
                self._say(name, "supervised; left alone")
                done = done and not only
            except _NeverOurs:
                self._say(name, "someone else's daemon; left alone")
                done = done and not only
            except (AgentError, OSError) as error:
                self._say(name, str(error))
                done = False
        modes = set(abandoned_modes(root)) - self._in_use
        for uuid in sorted(modes & self._reaped if only else modes):
            if not await self._restore_mode(uuid):
                done = False
        if not self._said:
            self._print("Nothing to reap.")
        return done

    async def _reap(self, paths: GroupPaths) -> None:
        gpu = read_binding(paths)
        uuid = gpu.uuid if gpu else None
        lock = GroupLock(paths)
        self._in_use.add(uuid)
        try:
            if not self._dry_run:
                lock.take(lock_only=True)
            elif is_locked(paths):
                raise GroupBusy(paths.name)
            left = find_leftovers(paths)
            if not left.daemon and not left.servers and is_listening(paths.control_socket):
                if not paths.status.exists():
                    raise _NeverOurs
                raise AgentError(
                    "left alone, because its daemon is not ours, or is in another PID namespace",
                    "Run `reap` on the host, or stop that daemon yourself.",
                )
            await self._end(paths, gpu, left)
            self._in_use.discard(uuid)
            self._reaped.add(uuid)
            self._remove(lock)
        finally:
            lock.undo()

    async def _end(self, paths: GroupPaths, gpu: Binding | None, left: ProcessRecord) -> None:
        doomed = [f"daemon {left.daemon.pid}"] if left.daemon else []
        doomed += [f"server {server.pid}" for server in left.servers]
        if not doomed:
            return
        if not self._force and (clients := await self._clients(gpu, left)):
            raise AgentError(
                f"still serving {count(len(clients), 'client')}: {listing(map(describe, clients))}",
                "Start an agent, which adopts its daemon, or cut them off with --force.",
            )
        self._say(paths.name, f"{self._tense('end', 'ending')} {listing(doomed)}")
        if not self._dry_run:
            processes = DaemonProcesses(paths)
            processes.inherit()
            await processes.retire_daemon()
            await processes.end_orphans()
            if processes.orphans:
                raise AgentError(
                    f"{listing(processes.orphans)} survives SIGKILL", "Look at `dmesg`."
                )

    async def _clients(self, gpu: Binding | None, left: ProcessRecord) -> list[int]:
        """List the clients. Some may have come since the agent died, so NVML is asked too."""
        clients = {client.pid for client in left.clients}
        if gpu and not gpu.simulated:
            try:
                usage = await SingleFlight().run(USAGE_DEADLINE, self._gpus.usage, gpu.uuid)
            except (AgentError, TimeoutError):
                raise AgentError("NVML cannot say whether it has clients", "Add --force.") from None
            clients |= usage.mps_clients.keys()
        return sorted(clients)

    def _remove(self, lock: GroupLock) -> None:
        name = lock.paths.name
        directory = lock.paths.directory
        if self._keep or not directory.exists():
            return
        if why := reason_to_keep(lock.paths, force=self._force):
            raise AgentError(f"did not remove {directory}, because {why}.")
        self._say(name, f"{self._tense('remove', 'removing')} {directory}")
        lock.remove()  # nothing happens in a dry run, which does not hold it

    async def _restore_mode(self, uuid: str) -> bool:
        self._say(uuid, f"{self._tense('restore', 'restoring')} the compute mode")
        try:
            if not self._dry_run:
                await SingleFlight().run(
                    MODE_DEADLINE, ComputeMode(self._gpus, self._root, uuid).restore
                )
        except (AgentError, TimeoutError) as error:
            self._say(uuid, str(error) or "NVML does not answer")
            return False
        return True

    def _tense(self, verb: str, gerund: str) -> str:
        return f"would {verb}" if self._dry_run else gerund

    def _say(self, subject: str, text: str) -> None:
        self._said = True
        self._print(f"{subject}: {text}")
