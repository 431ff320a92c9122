"""These stand in for the supervisor's adapters, and act on the model instead of on Linux.

They are annotated, so that mypy can hold them to the Protocols in `supervisor/adapters.py`.
"""

import asyncio
import errno
from collections.abc import Callable, Collection, Coroutine, Mapping
from datetime import UTC, datetime
from typing import Any, cast

from msgspec.structs import replace

from mps_agent.linux.clock import clock
from mps_agent.linux.processinfo import ProcessInfo
from mps_agent.linux.procfs import Identity
from mps_agent.model.codes import Code
from mps_agent.model.errors import AgentError
from mps_agent.model.events import Event, History
from mps_agent.model.gpu import Binding, Setup, Usage
from mps_agent.model.limits import Limits
from mps_agent.model.overrides import Overrides
from mps_agent.model.paths import GroupPaths
from mps_agent.model.status import GateState, GroupStatus
from mps_agent.mps import control
from mps_agent.mps.canary import Outcome
from mps_agent.mps.connections import Loss
from mps_agent.mps.control import ControlPipe
from mps_agent.mps.log import Note, ServerFailed
from mps_agent.mps.protocol import FrontEnd, NoAnswer, NoDaemon, Reading, Server, TurnedAway
from mps_agent.mps.text_protocol import TextProtocol
from mps_agent.nvml.device import DEADLINE, Sample
from mps_agent.rundir.admin import Progress, Request
from mps_agent.rundir.marks import ResetDue
from mps_agent.supervisor import adapters as supervisor
from mps_agent.supervisor.adapters import Parts
from mps_agent.supervisor.desired import Desired
from mps_agent.supervisor.incidents import was_interrupted
from mps_agent.supervisor.plan import Existing
from tests.simulation import world as model
from tests.testbed.values import T4

_FATAL_XID = "an Xid that needs a reset"


async def _takes_a_moment(world):
    await asyncio.sleep(world.random.uniform(0.001, 0.03))


class Pipe:
    """The control pipe answers the real `TextProtocol` as NVIDIA's daemon would."""

    def __init__(self, world):
        self._world = world

    async def ask(self, *commands, deadline=control.DEADLINE):
        world = self._world
        if world.has("shortage"):
            raise TurnedAway("cannot run the front end", code=Code.OUT_OF_RESOURCES)
        await _takes_a_moment(world)
        daemon = world.daemon
        if daemon and daemon.hung_until > clock():
            await asyncio.sleep(min(daemon.hung_until - clock(), deadline))
            if daemon.hung_until > clock() + 1e-6:
                raise NoAnswer("the daemon does not answer", code=Code.DAEMON_NOT_ANSWERING)
        if not daemon or daemon is not world.daemon:
            raise NoDaemon("the daemon does not listen", code=Code.DAEMON_NOT_LISTENING)
        if world.has("pipe held"):
            raise TurnedAway(
                "another front end holds the control pipe", code=Code.CONTROL_PIPE_HELD
            )
        return [self._reply(daemon, *command.split()) for command in commands]

    def _reply(self, daemon, name, *words):
        server = daemon.server
        if name == "get_server_list":
            return str(server.pid) if server else "-1" if daemon.cannot_fork else ""
        if name == "start_server":
            self._world.start_server()
            return ""
        if name.endswith("client_priority"):
            return "0"
        if "_default_" in name:
            daemon.defaults, reply = _limit_command(name, words, daemon.defaults)
            return reply
        if not server or words[0] != str(server.pid):
            return f"Server {words[0]} not found"
        ready = clock() >= server.ready_at
        world = self._world
        if name == "get_server_status" and ready and world.is_in_fault(server):
            return "FAULT"
        if name == "get_server_status":
            return "ACTIVE" if ready else "INITIALIZING"
        if not ready:
            return ""
        if name == "get_client_list":
            return "\n".join(str(client.pid) for client in world.clients_of(server))
        server.limits, reply = _limit_command(name, words, server.limits)
        return reply


def _limit_command(name, words, limits):
    """Return the limits after a getter or a setter, and its reply."""
    if name.endswith("thread_percentage"):
        if name.startswith("set"):
            limits = replace(limits, thread_percentage=int(words[-1]))
        return limits, f"{limits.thread_percentage or 100}.0"
    if name.startswith("set"):
        return replace(limits, memory_mib=int(words[-1].removesuffix("M"))), ""
    mib = limits.memory_mib
    return limits, "" if not mib else f"{mib // 1024}G" if mib >= 1024 else f"{mib}M"


class Daemon:
    """This is `mps.Daemon` on the model."""

    multi_user = False
    probe_seconds: float | None = None

    def __init__(self, world: Any) -> None:
        self._world = world
        self._daemon: Any = None
        self._protocol: Any = None
        self._last_clients: set[int] = set()
        self._stranded: set[int] = set()
        self.reading: Reading | None = None
        self.verified_at: datetime | None = None
        self.has_inherited = False
        world.evidence = {}  # each adapter tells a new agent afresh
        world.canary_has_worked = bool(world.marks["proof"])
        for server in world.servers:
            server.hangs = 0
        listed = {each.pid for each in world.status.clients} if world.status else set()
        for client in world.clients:
            client.taken_for_served = client.pid in listed
        world.is_sampled = False

    @property
    def canaries(self) -> set[int]:
        return set()

    @property
    def cut_off(self) -> set[int]:
        return set()

    @property
    def pid(self) -> int | None:
        return self._daemon and self._daemon.pid

    @property
    def has_socket(self) -> bool:
        return bool(self._daemon and self._daemon.has_socket)

    @property
    def servers(self) -> tuple[Server, ...]:
        return self.reading.servers if self.reading else ()

    @property
    def clients(self) -> set[int]:
        return self._alive(pid for server in self.servers for pid in server.clients)

    @property
    def orphans(self) -> list[int]:
        own = self._daemon and self._daemon.server
        return [s.pid for s in self._world.servers if s is not own and self.has_inherited]

    @property
    def stranded(self) -> set[int]:
        logged = (c.pid for c in self._world.clients if c.server and c.server.pid in self.orphans)
        return self._alive([*self._stranded, *logged]) if self.orphans else set()

    def _alive(self, pids):
        return set(pids) & {client.pid for client in self._world.clients}

    def take_losses(self) -> list[Loss]:
        """In the model, a client ends with its server."""
        return []

    def uid_of(self, pid: int) -> int | None:
        return (
            0
            if any(each.pid == pid for each in self._world.clients + self._world.servers)
            else None
        )

    def is_running(self, pid: int) -> bool:
        return bool(self._alive([pid]))

    def inherit(self, held_since: float) -> None:
        if not self.has_inherited:
            self._world.take_descriptor()
            self._daemon = self._world.daemon
            self._stranded = self._last_clients = set(self._world.recorded_clients)
            self.has_inherited = True

    async def start(self, limits: Limits, multi_user: bool) -> bool:
        world = self._world
        world.take_descriptor()
        self._protocol = TextProtocol(cast(ControlPipe, Pipe(world)), T4.memory_mib)
        if self._daemon:
            return True
        world.require(not world.directory.overrides.stopped, "a stopped group launches no daemon")
        world.require(world.daemon is None, "there is one daemon at a time")
        self._daemon = world.daemon = model.Daemon(next(world.pids), limits)
        await _takes_a_moment(world)
        return False

    def on_death(self, callback: Callable[[str, str], None]) -> None:
        daemon = self._daemon

        def died():
            if self._daemon is daemon:
                callback("was killed by SIGKILL", "")

        if daemon is self._world.daemon:
            daemon.on_death.append(died)
        else:
            asyncio.get_running_loop().call_soon(died)

    async def is_in_mode(self, multi_user: bool) -> bool:
        return True

    async def probe(self, wanted: Limits, priority: str, sets_servers: bool) -> Reading:
        reading: Reading = await self._protocol.probe(wanted, priority, sets_servers)
        self.reading = reading
        self.verified_at = datetime.fromtimestamp(clock(), UTC)
        world, daemon, server = self._world, self._daemon, self._daemon.server
        for client in world.clients:
            client.taken_for_served |= not world.is_sampled
        if reading.cannot_fork:
            world.evidence["a failed fork"] = lambda: world.daemon is daemon
        if server and any(each.state == "FAULT" and each.clients for each in reading.servers):
            hit = list(server.hit)
            world.evidence["a GPU fault"] = lambda: (
                world.daemon is daemon and any(client in world.clients for client in hit)
            )
        self._last_clients = self.clients
        self._stranded = self._stranded - self._last_clients
        return reading

    async def start_server(self) -> None:
        await self._protocol.start_server(0)

    async def end_server(self, pid: int, unharmed: Collection[int]) -> None:
        for server in [server for server in self._world.servers if server.pid == pid]:
            self._world.end_server(server)
        await _takes_a_moment(self._world)

    async def run_canary(
        self, server: int, share: Limits, deadline: float, overdue: Callable[[], None]
    ) -> Outcome:
        world, daemon, tested = self._world, self._daemon, self._daemon.server
        world.take_descriptor()
        if not tested or world.is_in_fault(tested):
            return Outcome(error="error 807")
        is_slow = world.next_canary_is_slow and not share.memory_mib
        if not (tested.wedged or is_slow):
            await _takes_a_moment(world)
            return self._pass(tested, share)
        world.next_canary_is_slow &= not is_slow
        await asyncio.sleep(deadline / 2)
        overdue()
        await asyncio.sleep(deadline / 2)
        if daemon.server is not tested:
            return Outcome(error="error 806")
        if tested.wedged and world.canary_has_worked and not world.is_in_fault(tested):
            tested.hangs += 1
        if tested.hangs > 1:  # the first canary may have begun before there was any doubt
            world.evidence["a hung canary"] = lambda: (
                world.daemon is daemon and daemon.server is tested
            )
        return Outcome(hung=True)

    def _pass(self, tested, share):
        world = self._world
        world.canary_has_worked = True
        if not share.memory_mib:
            return Outcome()
        return Outcome(sms=10, free_mib=1, exceeded_its_share=world.ignores_limits)

    async def other_front_ends(self) -> list[FrontEnd]:
        return []

    def notes(self) -> list[Note]:
        if not self._daemon:
            return []
        world = self._world
        notes: list[Note] = self._daemon.log
        self._daemon.log = []
        if any(isinstance(note, ServerFailed) for note in notes) and not self._daemon.server:
            world.evidence["a failed server"] = lambda: not self.servers
        return notes

    async def retire(self) -> None:
        world = self._world
        self.reading = None
        if self._daemon and self._daemon is world.daemon:
            asked = world.pending_interruptions() or world.directory.overrides.stopped
            world.require(
                self._daemon.doomed or asked or world.is_being_retired(), "no needless restart"
            )
            world.end_daemon()
        await _takes_a_moment(world)
        self._stranded = self._stranded | self._last_clients
        self._daemon = None

    async def end_orphans(self) -> None:
        doomed = self.orphans
        await _takes_a_moment(self._world)
        for server in [server for server in self._world.servers if server.pid in doomed]:
            self._world.end_server(server)

    async def reap(self) -> None:
        await self.retire()
        await self.end_orphans()

    def save_record(self) -> None:
        if self.has_inherited:
            self._world.recorded_clients = self._last_clients | self._stranded

    def tidy(self) -> None:
        self.save_record()

    async def send(self, command: str) -> str:
        return await self._protocol.send(command)

    def abandon(self) -> None:
        raise AssertionError("no second agent displaces this one")

    def cap_files(self) -> None:
        """The model has no files that grow."""

    def close(self) -> None:
        """The model has no log."""


class Device:
    """This is `nvml.Device` on the model."""

    def __init__(self, world: Any) -> None:
        self._world = world

    async def xids(self) -> list[int]:
        world = self._world
        if world.has("NVML hangs") or world.has("shortage"):
            await asyncio.sleep(DEADLINE)
            return []
        xids: list[int] = world.xids
        world.xids = []
        if 48 in xids:
            world.evidence[_FATAL_XID] = lambda: True
        return xids

    async def sample(self, also: Collection[int], last: Sample, after_xid: bool) -> Sample:
        world = self._world
        if world.has("NVML hangs") or world.has("shortage"):
            await asyncio.sleep(DEADLINE)
            world.is_sampled = False
            return Sample(processes=last.processes)
        usage = Usage(
            {client.pid: 100 for client in world.clients if client.has_memory},
            {client.pid: 100 for client in world.clients if not client.server},
        )
        processes = {
            c.pid: ProcessInfo(Identity(c.pid, 0), c.started_at, "python", "user")
            for c in world.clients
        }
        sample = Sample(usage, processes, clock())
        await _takes_a_moment(world)  # so the answer can be out of date when it arrives
        world.is_sampled = True
        return sample

    def exited(self, sample: Sample) -> set[int]:
        return sample.processes.keys() - {client.pid for client in self._world.clients}

    async def set_exclusive(self, exclusive: bool, deadline: float) -> None:
        world = self._world
        if exclusive or world.exclusive:
            await asyncio.sleep(min(max(0.001, world.until["NVML hangs"] - clock()), deadline))
            if world.has("NVML hangs"):
                raise AgentError("NVML does not answer about the compute mode")
            world.exclusive = exclusive

    async def release(self) -> None:
        await _takes_a_moment(self._world)


class Mark:
    """This is `rundir.marks.Mark` on the model."""

    def __init__(self, world: Any, name: str) -> None:
        self._world, self._name = world, name
        self.value: Any = world.marks[name]
        if isinstance(self.value, ResetDue):
            world.evidence[_FATAL_XID] = lambda: True

    def keep(self, value: Any) -> None:
        world = self._world
        self.value = value
        if self._name == "reset" and world.starts and not value:
            world.evidence.pop(_FATAL_XID, None)
        if not (value and (world.has("disk full") or world.has("shortage"))):
            world.marks[self._name] = value

    def refresh(self) -> Any:
        if self.value:
            self.keep(self.value)
        return self.value


class Directory:
    """This is `rundir.GroupDirectory` on the model. Its one agent always has the lock."""

    held = True
    held_since = 0.0
    lost = False

    def __init__(self, node: Any, paths: GroupPaths) -> None:
        self._node = node
        self._world = node.world
        self.paths = paths
        self.overrides: Overrides = node.world.overrides
        self.setup: Setup | None = node.world.setup

    def last_status(self) -> GroupStatus | None:
        return self._world.status

    def add_events(self, events: Collection[Event]) -> History:
        world = self._world
        if world.has("disk full") or world.has("shortage"):
            raise OSError(errno.ENOSPC, "No space left on device")
        world.event_counts.update(event.code for event in events)
        return History(counts=dict(world.event_counts))

    def take(self) -> None:
        self._world.name = self.paths.name

    def undo(self) -> None:
        raise AssertionError("taking the lock never fails")

    def remove(self) -> None:
        raise AssertionError("only a reservation removes its own directory")

    def release(self) -> None:
        """Nobody waits for the lock."""

    def repair(self, answer: Callable[[Request, Progress], Coroutine[object, object, str]]) -> None:
        self._world.setup = self.setup
        self.save_overrides()

    def save_overrides(self) -> None:
        if self.overrides != self._world.overrides:
            if self._world.has("disk full"):
                if self._world.overrides.stopped and not self.overrides.stopped:
                    self._world.overrides = Overrides(gpu=self.overrides.gpu)
                raise OSError(errno.ENOSPC, "No space left on device")
            self._world.overrides = self.overrides

    def publish(self, status: GroupStatus, gate: GateState) -> bool:
        world = self._world
        if world.has("disk full") or world.has("shortage"):
            self.close_gate()
            return False
        world.status = status
        world.admit(gate)
        return True

    def close_gate(self) -> None:
        self._world.gate = GateState.CLOSED

    def withdraw(self) -> None:
        self.close_gate()
        self._node.cancel_requests()  # as closing agent.sock does


class Root:
    """This is `supervisor.Root` on the model. It refuses nothing, and so shows every bad step."""

    def __init__(self, nodes: Any, is_successor: bool) -> None:
        self._nodes = nodes
        self._is_successor = is_successor

    def survey(
        self, wanted: Mapping[str, str], supervised: Collection[str]
    ) -> list[tuple[Existing, Binding | None]]:
        found: list[tuple[Existing, Binding | None]] = []
        for world in (node.world for node in self._nodes):
            if world.name and world.name not in supervised:
                interrupted = self._is_successor and world.status and was_interrupted(world.status)
                running = bool(world.daemon or world.servers or interrupted)
                uuid, stopped = world.gpu.uuid, world.overrides.stopped
                existing = Existing(world.name, uuid, running=running, stopped=stopped)
                found.append((existing, Binding(uuid=uuid, setup=world.setup)))
        return found

    async def is_mounted(self, name: str) -> bool:
        world = self._at(name).world
        await _takes_a_moment(world)
        return bool(world.mounted)

    def remove(self, name: str) -> None:
        self._unused(name).lose_directory()

    def rename(self, name: str, new_name: str) -> None:
        world = self._unused(name).world
        world.require(self._at(new_name) is None, "a name has one directory")
        world.name = new_name

    def as_left(self, name: str, setup: Setup) -> Desired:
        wanted: Desired = self._at(name).desired(name)
        return replace(wanted, limits=setup.limits, settings=setup.settings)

    def open(self, desired: Desired) -> Parts:
        (node,) = (node for node in self._nodes if node.world.gpu.uuid == desired.gpu.uuid)
        world = node.world
        world.require(self._at(desired.name) in (None, node), "pipe/ keeps its GPU")
        world.require(world.name in (None, desired.name), "a GPU keeps its directory")
        world.directory = directory = Directory(node, desired.paths)
        daemon = Daemon(world)
        reset, proof, fixed = (Mark(world, name) for name in ("reset", "proof", "fixed limits"))
        return Parts(daemon, Device(world), directory, reset, proof, fixed)

    def _at(self, name: str) -> Any:
        return next((node for node in self._nodes if node.world.name == name), None)

    def _unused(self, name: str) -> Any:
        node = self._at(name)
        world = node.world
        in_use = world.daemon or world.servers or world.mounted
        world.require(not in_use, "a directory that is in use stays")
        return node


def checked_root(nodes: Any, is_successor: bool) -> supervisor.Root:
    return Root(nodes, is_successor)
