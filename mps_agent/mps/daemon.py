"""Launches or adopts a group's daemon, probes it, and ends it."""

import asyncio
import contextlib
import math
import os
from collections.abc import Callable, Collection
from datetime import UTC, datetime
from pathlib import Path

from mps_agent.linux import procfs
from mps_agent.linux.clock import clock
from mps_agent.linux.files import socket_inode
from mps_agent.linux.process import Process
from mps_agent.model.errors import AgentError
from mps_agent.model.gpu import Gpu
from mps_agent.model.limits import Limits
from mps_agent.model.paths import ContainerMounts, GroupPaths
from mps_agent.mps import canary, launch
from mps_agent.mps.connections import Loss
from mps_agent.mps.control import ControlPipe, find_front_ends
from mps_agent.mps.log import ClientRefused, DaemonLog, Note
from mps_agent.mps.processes import DaemonProcesses
from mps_agent.mps.programs import Programs
from mps_agent.mps.protocol import FrontEnd, NoDaemon, Reading, Server
from mps_agent.mps.text_protocol import TextProtocol
from mps_agent.service.deadlines import SingleFlight, within

QUIT_WAIT = 0.15
CANARY_START = 60.0  # loading CUDA can be slow, and says nothing about the server
CANARY_KNOWN_FOR = 5.0  # after its end, since the log and NVML's last sample still name it


class Daemon:
    def __init__(
        self,
        paths: GroupPaths,
        gpu: Gpu,
        find_programs: Callable[[], Programs],
        mounts: ContainerMounts | None = None,
    ) -> None:
        self._mounts = mounts
        self._paths = paths
        self._gpu = gpu
        self._find_programs = find_programs
        self._processes = DaemonProcesses(paths)
        self._log = DaemonLog(paths, self._note_log)
        self._canaries: dict[int, float] = {}  # each pid, with when it can be forgotten
        self._unseen_canaries: set[int] = set()  # by the daemon, so far
        self._directory = paths.private  # the present daemon's own
        self._control: TextProtocol | None = None
        self._socket: int | None = None
        self._inherited_at: float | None = None
        self._retiring = False
        self._searches = SingleFlight()
        self.verified_at: datetime | None = None  # when `reading` was taken
        self.has_inherited = False
        self.multi_user = False
        self.reading: Reading | None = None  # the present daemon's last answer
        self.probe_seconds: float | None = None

    @property
    def pid(self) -> int | None:
        return self._processes.daemon.pid if self._processes.daemon else None

    @property
    def has_socket(self) -> bool:
        """Whether clients and servers can reach it. A probe cannot tell, as it uses a third way."""
        sockets = self._paths.control_socket, self._directory / "control"
        return self._socket is not None and set(map(socket_inode, sockets)) == {self._socket}

    @property
    def servers(self) -> tuple[Server, ...]:
        return self.reading.servers if self.reading else ()

    @property
    def clients(self) -> set[int]:
        """The last probe's clients that still run. Those in another PID namespace are pid 0."""
        listed = (pid for server in self.servers for pid in server.clients)
        return {pid for pid in listed if pid == 0 or procfs.exists(pid)}

    @property
    def orphans(self) -> list[int]:
        """The servers that outlived their daemon."""
        return self._processes.orphans

    @property
    def stranded(self) -> set[int]:
        """The clients that the orphans had when their daemon died."""
        return self._processes.stranded

    @property
    def cut_off(self) -> set[int]:
        """The processes that still run, though their server has ended."""
        return self._processes.connections.cut_off

    @property
    def canaries(self) -> set[int]:
        """Our own canaries, which must not be taken for clients."""
        self._canaries = {pid: until for pid, until in self._canaries.items() if clock() < until}
        return set(self._canaries)

    def take_losses(self) -> list[Loss]:
        """Return the servers that have been lost since the last call."""
        connections = self._processes.connections
        connections.forget_exited()
        if not connections.has_ended_server():
            return []
        self._log.read()  # for the clients that came after the last probe
        if losses := connections.take_losses():
            self.save_record()
        return losses

    def uid_of(self, pid: int) -> int | None:
        return procfs.uid_of(pid)

    def is_running(self, pid: int) -> bool:
        """Say whether a process is neither gone nor a zombie. Raises OSError during a shortage."""
        return procfs.identify(pid) is not None

    def inherit(self, held_since: float) -> None:
        """Take over whatever the last agent left running. Call it once the group is ours."""
        if self._inherited_at != held_since and not self.pid:
            self._processes.inherit(held_since)
            self._inherited_at = held_since
            self.has_inherited = True
            if self.pid or self._processes.connections.record():
                self._log.catch_up()

    def abandon(self) -> None:
        """Forget every process without a signal, since another agent has taken them over."""
        self._processes = DaemonProcesses(self._paths)
        self._control = self.reading = self._socket = self._inherited_at = None
        self.has_inherited = self._retiring = False

    async def start(self, limits: Limits, multi_user: bool) -> bool:
        """Adopt the inherited daemon or launch a new one, and return whether it was adopted."""
        paths = self._paths
        if self._retiring:  # a shortage got in the way
            await self.retire()
        if self.pid and await self._adopt(self.pid, multi_user):
            return True

        programs = self._find_programs()
        self._connect(paths.private, limits.memory_mib is not None)
        # Orphans may hold their dead daemon's socket open.
        if socket_inode(paths.control_socket) not in (None, self._socket) and not self.orphans:
            await launch.refuse_a_stranger(ControlPipe(self._find_programs, paths.pipe), paths)
        try:
            flag = await launch.mode_flag(programs, multi_user)
        except launch.Inconclusive:  # `is_in_mode` asks again
            flag, multi_user = None, False
        launch.clear_pipe(paths)
        output = self._log.open()
        self._log.make_room()
        launch.make_plain_files(paths)
        process = launch.spawn_daemon(
            programs, paths, self._gpu.uuid, limits, flag, output, self._mounts
        )
        launch.raise_open_files(process.pid)
        self.multi_user = flag is not None
        self._processes.multi_user_setting = multi_user
        self._processes.connections.forget_daemon()
        self._processes.set_daemon(process)
        await launch.await_socket(process, paths)
        launch.link_socket(paths)
        self._socket = socket_inode(paths.control_socket)
        return False

    async def _adopt(self, pid: int, multi_user: bool) -> bool:
        """Take over the inherited daemon, or end it if it serves another GPU."""
        paths = self._paths
        launched = launch.launch_settings(pid)
        if launched.gpu_uuid != self._gpu.uuid:
            await self.retire()
            return False
        self.multi_user = launched.multi_user
        if self._processes.multi_user_setting is None:
            self._processes.multi_user_setting = self.multi_user or multi_user
        directory = paths.pipe if launched.directory == paths.pipe else paths.private
        self._connect(directory, launched.has_memory_limit)
        launch.raise_open_files(pid)
        self._log.follow(pid)
        launch.link_socket(paths)  # the last agent may have died just before that
        self._socket = socket_inode(paths.control_socket)
        return True

    def _connect(self, directory: Path, has_memory_limit: bool) -> None:
        self._directory = directory
        pipe = ControlPipe(self._find_programs, directory, self._answerers)
        self._control = TextProtocol(pipe, self._gpu.whole_mib, has_memory_limit)

    def on_death(self, callback: Callable[[str, str], None]) -> None:
        """Call back with how the present daemon ended and its last log line, unless we end it."""

        def died(ended: "asyncio.Future[str]") -> None:
            if self._processes.daemon is process:
                self._log.read()
                callback(ended.result(), self._log.last_line)

        if process := self._processes.daemon:
            process.ended.add_done_callback(died)

    async def is_in_mode(self, multi_user: bool) -> bool:
        """Say whether the daemon meets this setting. Newer programs on disk do not change that."""
        if multi_user != self._processes.multi_user_setting:
            if self.multi_user != bool(await launch.mode_flag(self._find_programs(), multi_user)):
                return False
            self._processes.multi_user_setting = multi_user
        return True

    async def probe(self, wanted: Limits, priority: str, sets_servers: bool) -> Reading:
        self._log.read()
        self._processes.connections.begin_probe()
        began = clock()
        reading = await self._connected().probe(wanted, priority, sets_servers)
        self._unseen_canaries -= {pid for server in reading.servers for pid in server.clients}
        reading = self.reading = reading.without_clients(self.canaries)
        self.verified_at = datetime.now(UTC)
        self.probe_seconds = round(clock() - began, 4)
        self._processes.note([server.pid for server in reading.servers], self.clients)
        self._log.read()  # for the clients that came during the probe
        self._processes.connections.note_probe(reading.servers)
        self.save_record()
        return reading

    async def start_server(self) -> None:
        await self._connected().start_server(os.geteuid())

    async def end_server(self, pid: int, unharmed: Collection[int]) -> None:
        """End one of the present daemon's servers by a signal. `unharmed` clients have no work."""
        self._processes.connections.expect_end(pid, unharmed)
        await self._processes.end_server(pid)

    async def run_canary(
        self, server: int, share: Limits, deadline: float, overdue: Callable[[], None]
    ) -> canary.Outcome:
        """Run a canary as a client of this server, and call `overdue` at half of its deadline.

        The deadline begins when the daemon has seen the canary, and counts only time in which
        the canary, the daemon and its server could run.
        """
        if (uid := self.uid_of(server)) is None:
            return canary.Outcome(error="the server has ended")
        place = self._find_programs(), self._paths, self._gpu.uuid
        with canary.running(*place, uid, share, self._mounts) as running:
            pid, ended = running.process.pid, running.process.ended
            self._canaries[pid] = math.inf
            ended.add_done_callback(
                lambda _: self._canaries.update({pid: clock() + CANARY_KNOWN_FOR})
            )
            if not await self._until_seen(running.process):
                return canary.Outcome(error="the canary did not reach the daemon")
            if not await within(deadline / 2, [ended], [pid, *self._answerers()]):
                overdue()
                if not await within(deadline / 2, [ended], [pid, *self._answerers()]):
                    return canary.Outcome(hung=True)
            return running.outcome

    async def _until_seen(self, process: Process) -> bool:
        """Wait until the daemon has seen a canary, or that has ended. Say if either happened."""
        self._unseen_canaries = {process.pid}
        for _ in range(round(CANARY_START / 0.1)):
            self._log.read()
            if not self._unseen_canaries or await within(0.1, [process.ended]):
                return True
        return False

    async def send(self, command: str) -> str:
        return await self._connected().send(command)

    async def other_front_ends(self) -> list[FrontEnd]:
        """List the front ends that may be holding the control pipe, as far as a quick look can."""
        with contextlib.suppress(AgentError, OSError):
            programs = self._find_programs()
            return await self._searches.run(0.5, find_front_ends, programs, self._paths.pipe)
        return []

    def cap_files(self) -> None:
        """Keep what other users can write to from growing."""
        self._log.cap()

    def notes(self) -> list[Note]:
        """Return what the log has said since the last call, except about our canaries."""
        notes = self._log.notes()
        if canaries := self.canaries:  # a refusal names no client, so it may be the canary's
            others = (note for note in notes if getattr(note, "pid", None) not in canaries)
            return [note for note in others if not isinstance(note, ClientRefused)]
        return notes

    async def retire(self) -> None:
        """End the daemon alone. Its servers become orphans, and keep their clients."""
        self._control = self.reading = None
        self._retiring = True
        self._forget_daemon()
        await self._processes.retire_daemon()
        self._retiring = False

    async def end_orphans(self) -> None:
        await self._processes.end_orphans()

    async def reap(self) -> None:
        """End every process of the group, within about a second whatever state they are in."""
        process = self._processes.daemon
        self._forget_daemon()
        if process and self._control and self._may_end_servers and self.has_socket:
            await self._control.quit(QUIT_WAIT)  # lets servers release the GPU in order
            await within(QUIT_WAIT, [process.ended])
        try:
            await self.retire()
        finally:
            await self.end_orphans()

    def tidy(self) -> None:
        """Remove the dead daemon's sockets, but never a stranger's."""
        if socket_inode(self._paths.control_socket) in (None, self._socket):
            with contextlib.suppress(OSError):
                launch.clear_pipe(self._paths)
        self.save_record()

    def save_record(self) -> None:
        """Write down our processes for the next agent, but not before reading the last one's."""
        if self.has_inherited:
            self._processes.save()

    def close(self) -> None:
        self._log.close()

    @property
    def _may_end_servers(self) -> bool:
        return bool(self.reading and self.reading.servers and not self.reading.cannot_fork)

    def _note_log(self, text: str) -> None:
        self._processes.connections.note_log(text, self.canaries)
        self._unseen_canaries = {p for p in self._unseen_canaries if f"CLIENT {p} " not in text}

    def _forget_daemon(self) -> None:
        self._log.read()
        self._processes.connections.forget_daemon()

    def _answerers(self) -> list[int]:
        return [*filter(None, [self.pid]), *(server.pid for server in self.servers)]

    def _connected(self) -> TextProtocol:
        if self._control is None:
            raise NoDaemon("there is no daemon")
        return self._control
