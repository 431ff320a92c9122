"""Holds the processes that are provably ours: a daemon, and its servers.

They are recorded by pid and start time, so that the next agent can take over after a crash.
NVIDIA's own pid file is writable by everyone, and is never read.
"""

import contextlib
import math
import os
import re
import signal
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from mps_agent.linux import files, procfs
from mps_agent.linux.files import BadFile, set_aside
from mps_agent.linux.process import Process
from mps_agent.linux.procfs import Identity
from mps_agent.model.errors import raise_if_shortage
from mps_agent.model.limits import PIPE_VARIABLE
from mps_agent.model.paths import GroupPaths, is_group_name
from mps_agent.mps.connections import Connections, ServerConnection
from mps_agent.mps.programs import reply_name
from mps_agent.service.deadlines import within
from mps_agent.service.logs import log

TERM_WAIT = 0.2
KILL_WAIT = 0.4


class ProcessRecord(Struct, frozen=True):
    """`processes.json`, by which the next agent finds our processes."""

    version: int = 1
    universe: str = ""
    daemon: Identity | None = None
    servers: list[Identity] = []
    clients: list[Identity] = []
    connections: list[ServerConnection] = []
    multi_user_setting: bool | None = None  # the one that the daemon is known to meet


def _read_record(paths: GroupPaths) -> ProcessRecord:
    return files.read_if_there(paths.processes, ProcessRecord, 1 << 20) or ProcessRecord()


def find_leftovers(paths: GroupPaths, held_since: float = math.inf) -> ProcessRecord:
    """Find what an earlier agent left running in this group."""
    try:
        record = _read_record(paths)
    except BadFile as error:
        log.warning("looking for the group's processes by their log, since %s", error)
        record = ProcessRecord()
    if record.universe != procfs.pid_universe():
        record = ProcessRecord()
    daemon = record.daemon if record.daemon and record.daemon.is_running() else None
    servers = {server for server in record.servers if server.is_running()}
    if daemon is None:
        # The agent may have died before it recorded them, or the record may have been deleted.
        for found in _writers_of_log(paths, held_since):
            if procfs.session_of(found.pid) == found.pid and daemon is None:
                daemon = found
            else:
                servers.add(found)
    if daemon:  # and those that it has started since
        members = (pid for pid in procfs.pids() if procfs.session_of(pid) == daemon.pid)
        servers |= {found for found in map(procfs.identify, members) if found and found != daemon}
    clients = [client for client in record.clients if client.is_running()]
    setting = record.multi_user_setting if daemon == record.daemon else None
    return msgspec.structs.replace(
        record, daemon=daemon, servers=sorted(servers), clients=clients, multi_user_setting=setting
    )


def groups_with_processes(root: Path) -> list[str]:
    """Name the groups that have live processes, even if their directory is gone."""
    pattern = re.escape(os.path.realpath(root)) + r"/([^/]+)/log/control\.log( \(deleted\))?"
    matches = (re.fullmatch(pattern, target) for target in procfs.outputs().values())
    names = {match[1] for match in matches if match and is_group_name(match[1])}
    return sorted(name for name in names if _writers_of_log(GroupPaths(root, name), -math.inf))


def _writers_of_log(paths: GroupPaths, held_since: float) -> list[Identity]:
    """Find the processes whose output is the group's log, which only an agent hands out."""
    path = os.path.realpath(paths.log)
    found = []
    for pid, target in procfs.outputs(held_since).items():
        if target not in (path, f"{path} (deleted)") or not (identity := procfs.identify(pid)):
            continue
        try:
            output = f"/proc/{pid}/fd/1"
            # The same path in another container is another file, and anyone can read ours.
            if target == path:
                ours = os.path.samefile(output, path)
            else:
                ours = procfs.wrote_in(pid, Path(path).parent)
            writes = os.lstat(output).st_mode & 0o200 and os.stat(output).st_uid == os.geteuid()
            directories = [str(each) for each in paths.daemon_directories]
            if ours and writes and procfs.variable_of(pid, PIPE_VARIABLE) in directories:
                found.append(identity)
        except OSError as error:
            raise_if_shortage(error)
    return sorted(found, key=lambda identity: identity.started)


def _end_front_ends(paths: GroupPaths, held_since: float) -> None:
    """End a dead agent's front ends: one that waits for an answer can hold the pipe for ever."""
    ours = [f"/memfd:{reply_name(each)} (deleted)" for each in paths.daemon_directories]
    for pid in (pid for pid, target in procfs.outputs(held_since).items() if target in ours):
        identity = procfs.identify(pid)
        is_ours = procfs.uid_of(pid, real=True) == os.getuid() and procfs.output_of(pid) in ours
        if identity and is_ours and (process := Process.attach(identity)):
            process.send(signal.SIGKILL)


class DaemonProcesses:
    def __init__(self, paths: GroupPaths) -> None:
        self._paths = paths
        self.daemon: Process | None = None
        self._daemon_identity: Identity | None = None
        self._servers: dict[Identity, Process] = {}
        self._orphans: dict[Identity, Process] = {}
        self._clients: set[Identity] = set()
        self._stranded: set[Identity] = set()  # the orphans' clients, as last seen
        self.connections = Connections()
        self.multi_user_setting: bool | None = None
        self._saved: ProcessRecord | None = None

    @property
    def orphans(self) -> list[int]:
        self._orphans = _running(self._orphans)
        return sorted(identity.pid for identity in self._orphans)

    @property
    def stranded(self) -> set[int]:
        # A client that came after the last probe may hold no memory yet, so only the log has it.
        self._stranded |= self.connections.clients_of(self._orphans)
        self._stranded = {c for c in self._stranded if self.orphans and c.is_running()}
        return {client.pid for client in self._stranded}

    def inherit(self, held_since: float = math.inf) -> None:
        """Take hold of whatever an earlier agent left."""
        left = find_leftovers(self._paths, held_since)
        if left.daemon and (daemon := Process.attach(left.daemon)):
            self.daemon = daemon
            self._daemon_identity = left.daemon
            self.multi_user_setting = left.multi_user_setting
            _end_front_ends(self._paths, held_since)
        for identity in left.servers:
            if server := Process.attach(identity):
                current = self.daemon and procfs.session_of(identity.pid) == self.daemon.pid
                (self._servers if current else self._orphans)[identity] = server
        self._clients = set(left.clients)
        self._stranded |= self._clients
        self.connections.restore(left.connections)

    def set_daemon(self, daemon: Process) -> None:
        self.daemon = daemon
        self._daemon_identity = None
        with contextlib.suppress(OSError):  # `_hold` tries again
            self._daemon_identity = procfs.identify(daemon.pid)
        self._clients = set()
        self.save()

    def note(self, servers: Iterable[int], clients: Iterable[int]) -> None:
        """Remember what the daemon listed."""
        self._servers = _running(self._servers)
        self._hold(servers)
        known = {client.pid: client for client in self._clients}
        self._clients = {c for pid in clients if (c := known.get(pid) or procfs.identify(pid))}
        self._stranded -= self._clients

    def save(self) -> None:
        record = ProcessRecord(
            daemon=self._daemon_identity,
            servers=sorted(_running(self._servers | self._orphans)),
            clients=sorted(self._clients | self._stranded),
            connections=self.connections.record(),
            multi_user_setting=self.multi_user_setting,
        )
        if record != self._saved or not self._paths.processes.exists():
            # Without the file, the next agent still finds them by their log.
            with contextlib.suppress(OSError):
                if self._saved is None:
                    self._keep_unread_record()
                stamped = msgspec.structs.replace(record, universe=procfs.pid_universe())
                files.replace(self._paths.processes, msgspec.json.encode(stamped))
                self._saved = record

    def _keep_unread_record(self) -> None:
        try:
            _read_record(self._paths)
        except BadFile:
            set_aside(self._paths.processes)

    async def retire_daemon(self) -> None:
        """End the daemon alone. Its servers become orphans, and keep their clients."""
        if daemon := self.daemon:
            daemon.send(signal.SIGKILL)
            await within(KILL_WAIT, [daemon.ended])
            self._orphans |= self._servers  # first, since a shortage can fail the next step
            self._stranded |= self._clients
            self._hold(procfs.pids())  # after its death, when it can fork no more
            if self._daemon_identity:
                self._servers[self._daemon_identity] = daemon  # if stuck in the driver
        self._orphans |= self._servers
        self._stranded |= self._clients
        self.daemon = self._daemon_identity = None
        self._servers = {}
        self._clients = set()

    async def end_orphans(self) -> None:
        self.connections.forget_exited()
        await _end(list(self._orphans.values()))

    async def end_server(self, pid: int) -> None:
        await _end([server for server in self._servers.values() if server.pid == pid])

    def _hold(self, pids: Iterable[int]) -> None:
        """Keep those that are in the daemon's session, which only its descendants can be."""
        if self.daemon is None:
            return
        session = self.daemon.pid
        if self._daemon_identity is None and not self.daemon.ended.done():
            self._daemon_identity = procfs.identify(session)
        if procfs.identify(session) not in (None, self._daemon_identity):
            return  # the pid has been reused, so the session was empty
        for pid in pids:
            if pid != session and procfs.session_of(pid) == session:
                identity = procfs.identify(pid)
                if identity and identity not in self._servers:
                    server = Process.attach(identity)
                    if server and procfs.session_of(pid) == session:
                        self._servers[identity] = server


def _running(processes: dict[Identity, Process]) -> dict[Identity, Process]:
    return {key: process for key, process in processes.items() if not process.ended.done()}


async def _end(doomed: Sequence[Process]) -> None:
    for signals, wait in (
        ((signal.SIGTERM, signal.SIGCONT), TERM_WAIT),
        ((signal.SIGKILL,), KILL_WAIT),
    ):
        for process in doomed:
            for number in signals:
                process.send(number)
        await within(wait, [process.ended for process in doomed])
