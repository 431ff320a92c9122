"""Remembers each client's server, and so knows who has lost theirs.

Nobody else can tell: such a process keeps running, and neither the daemon nor NVML lists it.
One that has only finished with the GPU looks the same, so an orderly end cuts nobody off.
"""

import contextlib
import re
from collections.abc import Collection, Iterable

from msgspec import Struct

from mps_agent.linux import procfs
from mps_agent.linux.procfs import Identity
from mps_agent.mps.log import PREFIX
from mps_agent.mps.protocol import Server

_CHANGE = re.compile(
    rf"^{PREFIX}(?:NEW CLIENT ([0-9]{{1,9}}) from user [0-9]+: Server (already exists|is not ready)"
    rf"|Server ([0-9]{{1,9}}) exited|NEW SERVER ([0-9]{{1,9}}): Ready)",
    re.MULTILINE,
)


class ServerConnection(Struct, frozen=True, order=True):
    """A connection joins a client to its server. It is `lost` once that has been reported."""

    client: Identity
    server: Identity
    lost: bool = False
    waits: bool = False  # for the server to exit, which that does once it is idle


class Loss(Struct, frozen=True):
    """A server has ended, and these were its clients when it was last seen."""

    server: int
    clients: list[int]


class Connections:
    """Follows the clients of a group's servers, by the probes and the daemon's log."""

    def __init__(self) -> None:
        self._clients: dict[Identity, set[Identity]] = {}  # by server, until its end is reported
        self._lost: set[ServerConnection] = set()
        self._current: Identity | None = None  # the present daemon's ready server
        self._takes_clients = False
        self._announced: Identity | None = None  # the log's ready server, which may be newer
        self._ending: int | None = None  # the server that the agent ends by a signal
        self._waiting: set[ServerConnection] = set()  # the clients of another uid
        self._latecomers: set[ServerConnection] = set()  # since the last probe began

    @property
    def cut_off(self) -> set[int]:
        """The processes that still run, though their server does not."""
        self._lost = {each for each in self._lost if each.client.is_running()}
        return {each.client.pid for each in self._lost}

    def clients_of(self, servers: Collection[Identity]) -> set[Identity]:
        return {client for server in servers for client in self._clients.get(server, ())}

    def record(self) -> list[ServerConnection]:
        live = [ServerConnection(c, server) for server, own in self._clients.items() for c in own]
        return sorted([*live, *self._lost, *self._waiting])

    def restore(self, record: Iterable[ServerConnection]) -> None:
        for each in record:
            if each.lost:
                self._lost.add(each)
            elif each.waits:
                self._waiting.add(each)
            else:
                self._clients.setdefault(each.server, set()).add(each.client)
        self._current = max(self._clients, key=lambda server: server.started, default=None)
        self._takes_clients = True

    def begin_probe(self) -> None:
        """Note that the next answer covers all who have come so far, and maybe nobody after."""
        self._latecomers.clear()

    def note_probe(self, servers: Iterable[Server]) -> None:
        """Take the daemon's word for its servers' clients. Raises OSError during a shortage."""
        for server in servers:
            if server.limits is not None and (identity := procfs.identify(server.pid)):
                known = {client.pid: client for client in self._clients.get(identity, ())}
                found = (known.get(pid) or procfs.identify(pid) for pid in server.clients)
                clients = self._clients[identity] = set(filter(None, found))
                clients.update(late.client for late in self._latecomers if late.server == identity)
                self._lost = {each for each in self._lost if each.client not in clients}
                self._waiting -= {
                    each
                    for each in self._waiting
                    if each.server == identity
                    and (each.client in clients or not each.client.is_running())
                }
                self._current = identity
                self._takes_clients = True

    def expect_end(self, server: int, unharmed: Collection[int]) -> None:
        """Note that the agent ends a server, which is news only if a client loses by that."""
        self._ending = server
        for identity, clients in self._clients.items():
            if identity.pid == server:
                clients -= {each for each in clients if each.pid in unharmed}

    def note_log(self, text: str, canaries: Collection[int] = ()) -> None:
        """Add the clients that have come since the last probe."""
        for client, outcome, exited, ready in _CHANGE.findall(text):
            with contextlib.suppress(OSError):
                if ready:
                    self._announced = procfs.identify(int(ready))
                elif exited:
                    self._announced = None
                    if self._current and self._current.pid == int(exited):
                        self._takes_clients = False
                elif outcome == "is not ready":  # a server makes way for another uid's canary too
                    self._note_arrival(int(client), waits=True)
                elif int(client) not in canaries:
                    self._note_arrival(int(client), waits=False)

    def _note_arrival(self, pid: int, waits: bool) -> None:
        identity = procfs.identify(pid)
        probed = self._current if self._takes_clients else None
        if waits and (server := self._announced or probed):
            # By now it may have been served, and be gone.
            self._waiting.add(ServerConnection(identity or Identity(pid, 0), server, waits=True))
        elif not waits and identity and probed:
            self._clients[probed].add(identity)
            self._latecomers.add(ServerConnection(identity, probed))

    def forget_daemon(self) -> None:
        """Note that the daemon is gone or going, so that an idle server's end is no news."""
        self._current = self._announced = None
        self._waiting = {each for each in self._waiting if not each.server.is_running()}
        self.forget_exited()

    def forget_exited(self) -> None:
        """Drop the clients that have left a live server which no probe reports on."""
        for server, clients in self._clients.items():
            if server != self._current and server.is_running():
                self._clients[server] = {each for each in clients if each.is_running()}

    def has_ended_server(self) -> bool:
        return not all(server.is_running() for server in self._clients)

    def take_losses(self) -> list[Loss]:
        """Return, once each, the servers that have ended with clients or without being asked to."""
        losses = []
        for server in [each for each in self._clients if not each.is_running()]:
            clients = self._clients.pop(server)
            asked = server != self._current
            if server.pid == self._ending:
                asked = True
                clients = {each for each in clients if each.is_running()}
            elif any(each.server == server for each in self._waiting):
                asked, clients = True, set()  # they have left since the last probe
            if server == self._current:
                self._current = None
            self._lost |= {ServerConnection(client, server, lost=True) for client in clients}
            if clients or not asked:
                losses.append(Loss(server.pid, sorted(client.pid for client in clients)))
        self._waiting = {
            each
            for each in self._waiting
            if each.server in self._clients or each.server.is_running()
        }
        return losses
