"""This is the model: one GPU, with the daemons, servers and clients that are really on it."""

import errno
import itertools
import math
from collections import Counter
from dataclasses import dataclass, field

from msgspec.structs import replace

from mps_agent.linux.clock import clock
from mps_agent.model.limits import Limits
from mps_agent.model.overrides import Overrides
from mps_agent.model.status import GateState
from mps_agent.mps.log import ClientArrived, ServerFailed
from tests.testbed.rig import uuid
from tests.testbed.values import T4

SERVER_START = 0.3
TROUBLES = "pipe held", "NVML hangs", "shortage", "disk full", "servers fail"


class Breach(Exception):
    """An invariant does not hold."""


@dataclass(eq=False)
class Server:
    pid: int
    limits: Limits
    ready_at: float
    wedged: bool = False
    hangs: int = 0  # the canaries that it has hung, under this agent
    hit: list = field(default_factory=list)  # the clients of a fatal GPU error


@dataclass(eq=False)
class Daemon:
    pid: int
    defaults: Limits
    server: Server | None = None
    hung_until: float = 0
    has_socket: bool = True
    doomed: bool = False  # a fault has justified its end
    cannot_fork: bool = False
    log: list = field(default_factory=list)  # the notes that no agent has read yet
    on_death: list = field(default_factory=list)


@dataclass(eq=False)
class Client:
    pid: int
    started_at: float
    server: Server | None  # None if it found no daemon, and so runs without limits
    must_be_reported: bool = False
    doomed: bool = False
    hung: bool = False  # in making its context on a wedged server, which lists it all the same
    memory_from: float = 0  # a slow one makes its context only then
    taken_for_served: bool = False  # the last agent listed it, or NVML had not answered yet

    @property
    def has_memory(self):
        return bool(self.server) and not self.hung and clock() >= self.memory_from


@dataclass(eq=False)
class Interruption:
    is_stop: bool
    force: bool
    began_at: float
    ended_at: float = math.inf
    unfinished: bool = False  # a stop that a shortage held up, and that the agent keeps trying


class World:
    """The world outlives agents, and sees every harm that one of them does."""

    def __init__(self, random, beside=None):
        self.random = random
        self.gpu = replace(T4, index=1, uuid=uuid(1)) if beside else T4
        self.pids = beside.pids if beside else itertools.count(10**7)  # above any real pid
        self.story = beside.story if beside else []
        self.breaches = beside.breaches if beside else []
        self.daemon = None
        self.servers = []
        self.clients = []
        self.exclusive = False
        self.interruptions = []  # each restart or stop that an operator has asked for
        self.directory = None  # as the present agent holds it
        self.retired_at = -math.inf  # when a change of configuration last ended its group
        self.mounted = False
        self.event_counts = Counter()
        self.xids = []  # which no agent has read yet
        self.marks = dict.fromkeys(["reset", "proof", "fixed limits"])  # as they are on disk
        self.ignores_limits = False
        self.next_canary_is_slow = False
        self.slow_until = 0  # of the last client that is slow to take memory
        self.canary_has_worked = False  # as far as the present agent can know
        self.is_sampled = False  # the present agent has an answer from NVML
        self.starts = 0  # the `start` requests that are running
        # Why the GPU cannot serve, as far as the agent has been told. Each says if it still holds.
        self.evidence = {}
        self.remove_directory()
        # When each passing trouble of the host ends:
        self.until = beside.until if beside else dict.fromkeys(TROUBLES, 0)

    def remove_directory(self):
        self.name = self.setup = self.status = None
        self.overrides = Overrides(gpu=self.gpu.uuid)
        self.gate = GateState.CLOSED
        self.recorded_clients = set()

    def tell(self, text):
        self.story.append(f"{clock():9.3f} GPU {self.gpu.index}: {text}")

    def require(self, holds, invariant):
        """Record a breach. Raising it would only have the agent catch it."""
        if not holds:
            self.tell(f"BREACH: {invariant}")
            self.breaches.append(invariant)

    def has(self, trouble):
        return clock() < self.until[trouble]

    def take_descriptor(self):
        if self.has("shortage"):
            raise OSError(errno.EMFILE, "Too many open files")

    def start_server(self):
        daemon = self.daemon
        if daemon.server is None and self.has("servers fail"):
            daemon.log.append(ServerFailed("no CUDA-capable device is detected"))
        elif daemon.server is None and not daemon.cannot_fork:
            self.evidence.pop("a failed server", None)
            daemon.server = Server(next(self.pids), daemon.defaults, clock() + SERVER_START)
            self.servers.append(daemon.server)
        return daemon.server

    def end_daemon(self):
        daemon, self.daemon = self.daemon, None
        return daemon

    def end_server(self, server):
        for client in self.clients_of(server):
            excused = client.doomed or client.hung or self.may_cut_off(client)
            self.require(excused, "no client is cut off")
            self.clients.remove(client)
        self.servers.remove(server)
        if self.daemon and self.daemon.server is server:
            self.daemon.server = None

    def pending_interruptions(self):
        """List the requests that are running. What one has set off may take a moment more."""
        return [
            each
            for each in self.interruptions
            if clock() < each.ended_at + 1 or (each.unfinished and self.directory.overrides.stopped)
        ]

    def is_being_retired(self):
        return clock() < self.retired_at + 1

    def may_cut_off(self, client):
        """A stop cannot spare a client that comes after it has looked, or that nothing can see."""
        blind = max(self.until.values()) > client.started_at
        if self.is_being_retired() and client.started_at > self.retired_at - 0.6:
            return True
        return any(
            each.force or (each.is_stop and (client.started_at > each.began_at - 0.5 or blind))
            for each in self.pending_interruptions()
        )

    def clients_of(self, server):
        return [client for client in self.clients if client.server is server]

    def working(self, server):
        return [client for client in self.clients_of(server) if not client.hung]

    def is_in_fault(self, server):
        return any(client in self.clients for client in server.hit)

    def add_client(self):
        """Start a CUDA process, and return it unless CUDA gives it an error.

        One that meets a hung daemon ends up without limits too.
        """
        daemon = self.daemon
        reachable = daemon and daemon.has_socket and clock() >= daemon.hung_until
        server = self.start_server() if reachable else None
        if reachable and (server is None or self.is_in_fault(server)):
            return None
        client = Client(next(self.pids), clock(), server, hung=bool(server and server.wedged))
        self.clients.append(client)
        if server:
            daemon.log.append(ClientArrived(client.pid))
        return client

    def admit(self, gate):
        """Set the gate, which must not let a workload onto a GPU that is known not to serve."""
        self.gate = gate
        for cause, holds in self.evidence.items():
            self.require(
                gate is GateState.CLOSED or not holds(), f"no work is admitted after {cause}"
            )
