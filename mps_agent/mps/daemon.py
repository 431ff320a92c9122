"""One group's daemon through its lives: launched or adopted, probed, retired and reaped."""

import contextlib
import os
from collections.abc import Callable

from mps_agent.linux.files import socket_inode
from mps_agent.linux.process import Process
from mps_agent.linux.waiting import within
from mps_agent.model.gpu import Gpu
from mps_agent.model.limits import Limits
from mps_agent.model.paths import GroupPaths
from mps_agent.mps import launch
from mps_agent.mps.control import ControlPipe, NoDaemon
from mps_agent.mps.log import DaemonLog
from mps_agent.mps.probe import Prober, Reading
from mps_agent.mps.processes import DaemonProcesses
from mps_agent.mps.programs import Programs

QUIT_WAIT = 0.15


async def _mode_flag(programs: Programs, multi_user: bool) -> str | None:
    return await launch.multi_user_flag(programs) if multi_user and os.geteuid() == 0 else None


class Daemon:
    def __init__(self, paths: GroupPaths, gpu: Gpu, find_programs: Callable[[], Programs]) -> None:
        self._paths, self._gpu, self._find_programs = paths, gpu, find_programs
        self.family = DaemonProcesses(paths)
        self.log = DaemonLog(paths)
        self.multi_user = False
        self.reading: Reading | None = None  # the present daemon's last answer
        self._link: tuple[ControlPipe, Prober] | None = None
        self._socket: int | None = None
        self._inherited = False

    def inherit(self, held_since: float) -> None:
        """Once the group is ours, so is whatever its last agent left running."""
        if not self._inherited:
            self._inherited = True
            self.family.inherit(held_since)

    async def start(self, limits: Limits, multi_user: bool) -> tuple[Process, bool]:
        """A running daemon, and whether it was adopted."""
        paths, programs = self._paths, self._find_programs()
        pipe = ControlPipe(programs, paths.pipe)
        self._link = pipe, Prober(pipe, self._gpu.memory_mib)

        if process := self.family.daemon:
            uuid, self.multi_user = launch.launch_settings(process.pid)
            if uuid == self._gpu.uuid:
                self.log.follow(process.pid)
                self._socket = socket_inode(paths.control_socket)
                return process, True
            await self.retire()
            self._link = pipe, Prober(pipe, self._gpu.memory_mib)

        if socket_inode(paths.control_socket) not in (None, self._socket) and not (
            self.family.orphans  # they may hold their dead daemon's socket open
        ):
            await launch.refuse_a_stranger(pipe, paths)
        flag = await _mode_flag(programs, multi_user)
        launch.clear_pipe(paths)
        output = self.log.open()
        self.log.make_room()
        process = launch.spawn_daemon(programs, paths, self._gpu.uuid, limits, flag, output)
        self.multi_user = flag is not None
        self.family.welcome(process)
        await launch.await_socket(process, paths)
        self._socket = socket_inode(paths.control_socket)
        return process, False

    @property
    def has_socket(self) -> bool:
        """Root's front end uses a second socket, so a probe would not miss the clients' one."""
        return self._socket is not None and socket_inode(self._paths.control_socket) == self._socket

    @property
    def clients(self) -> set[int]:
        """As last listed. Those outside our PID namespace are all pid 0."""
        servers = self.reading.servers if self.reading else ()
        return {pid for server in servers for pid in server.clients}

    async def is_in_mode(self, multi_user: bool) -> bool:
        """Whether a new daemon would be in the same mode as this one."""
        if self.multi_user == multi_user:
            return True
        return self.multi_user == bool(await _mode_flag(self._find_programs(), multi_user))

    async def probe(self, wanted: Limits, priority: int) -> Reading:
        reading = self.reading = await self._linked()[1].probe(wanted, priority)
        self.family.note([server.pid for server in reading.servers], self.clients)
        return reading

    async def ask(self, command: str) -> str:
        return (await self._linked()[0].ask(command))[0]

    async def retire(self) -> None:
        self._link = self.reading = None
        await self.family.retire_daemon()

    async def reap(self) -> None:
        """End every process of the group, within about a second whatever state they are in."""
        process = self.family.daemon
        if process and self._link and self.reading and self.reading.servers and self.has_socket:
            await self._link[0].quit(QUIT_WAIT)  # lets servers release the GPU in order
            await within(QUIT_WAIT, [process.ended])
        await self.retire()
        await self.family.end_orphans()

    def tidy(self) -> None:
        """Remove the dead daemon's sockets, but never a stranger's."""
        if socket_inode(self._paths.control_socket) in (None, self._socket):
            with contextlib.suppress(OSError):
                launch.clear_pipe(self._paths)
        self.family.save()

    def _linked(self) -> tuple[ControlPipe, Prober]:
        if self._link is None:
            raise NoDaemon("there is no daemon")
        return self._link
