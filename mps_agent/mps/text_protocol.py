"""Knows the commands of `nvidia-cuda-mps-control`, and their replies."""

import math
import re
from collections.abc import Mapping

from msgspec.structs import replace

from mps_agent.model.limits import PRIORITIES, Limits
from mps_agent.mps.control import PROBE_DEADLINE, ControlPipe
from mps_agent.mps.protocol import ACTIVE, FAULT, INITIALIZING, Reading, Server

_ROUNDS = 3  # a new server takes one round to be seen, and one more if it has a limit to lift


def parse_pids(reply: str) -> tuple[int, ...]:
    return tuple(int(pid) for pid in re.findall(r"^ *([0-9]{1,9}) *$", reply, re.MULTILINE))


def _server_pids(reply: str) -> tuple[int, ...]:
    """List each server once. Only a client can be pid 0, which to `kill` is our own group."""
    return tuple(dict.fromkeys(pid for pid in parse_pids(reply) if pid))


def read_limits(memory: str, threads: str, wanted: Limits, total_mib: int) -> Limits | None:
    """Read two getters' replies as limits, or return None if they are not an answer.

    The daemon rounds down to whole G from 1024M up. A reply that agrees at its own precision
    stands for the exact value that was just set.
    """
    if not re.fullmatch(r"[0-9]{1,3}(\.[0-9]*)?", threads) or not 0 < float(threads) <= 100:
        return None
    percentage: int | None = math.ceil(float(threads))  # up, so that 0.5 is not "no limit"
    if percentage == 100 and wanted.thread_percentage != 100:
        percentage = None

    size = re.fullmatch(r"([0-9]{1,20}) ?([MG])B?", memory)
    if not size or not int(size[1]):
        return Limits(None, percentage)
    number = int(size[1])
    unit = 1024 if size[2] == "G" else 1
    if wanted.memory_mib is not None and wanted.memory_mib // unit == number:
        return Limits(wanted.memory_mib, percentage)
    return Limits(None if number >= total_mib // unit else number * unit, percentage)


class _Scope:
    """The same four commands exist for the defaults and for each server."""

    def __init__(self, pid: int | None) -> None:
        self._kind, self._pid = ("_default", "") if pid is None else ("", f" {pid}")

    def commands(self, memory_mib: int | None, threads: int) -> dict[str, str]:
        # Device 0, always: the daemon sees one GPU, and a UUID here would erase the limit.
        memory = f"{self._kind}_device_pinned_mem_limit{self._pid} 0"
        thread = f"{self._kind}_active_thread_percentage{self._pid}"
        return {
            "memory before": f"get{memory}",
            "threads before": f"get{thread}",
            # Set every time, since drift within one G cannot be read.
            **({"set memory": f"set{memory} {memory_mib}M"} if memory_mib else {}),
            "set threads": f"set{thread} {threads}",
            "memory": f"get{memory}",
            "threads": f"get{thread}",
        }


class TextProtocol:
    """Talks to one daemon, up to r615. Each method has a deadline, and raises ControlError."""

    def __init__(self, pipe: ControlPipe, total_mib: int, has_limit: bool = False) -> None:
        self._pipe = pipe
        self._total = total_mib
        self._pids: tuple[int, ...] = ()
        # A limit in the daemon's environment does not read back, but its servers inherit it.
        self._limited = has_limit
        self._last: Reading | None = None

    async def start_server(self, uid: int) -> None:
        await self.send(f"start_server -uid {uid}")

    async def send(self, command: str) -> str:
        return (await self._pipe.ask(command))[0]

    async def quit(self, deadline: float) -> None:
        await self._pipe.quit(deadline)

    async def probe(self, wanted: Limits, priority: str, sets_servers: bool = True) -> Reading:
        """Set the limits and the priority, read them back, and list servers and clients.

        Without `sets_servers`, only the defaults are set, and live servers are only read.
        """
        repaired: tuple[str, ...] = ()
        for _ in range(_ROUNDS):
            pids = self._pids
            was_limited = self._limited
            reading = self._last = await self._round(wanted, priority, sets_servers)
            repaired += reading.repaired
            lifts = wanted.memory_mib is None and self._limited and not was_limited
            if self._pids == pids and not lifts:
                break
        return replace(reading, repaired=repaired)

    async def _round(self, wanted: Limits, priority: str, sets_servers: bool) -> Reading:
        # A limit is lifted by raising it to the whole GPU: what `0M` does to a server is unknown.
        memory = wanted.memory_mib or (self._total if self._limited else None)
        batch = {
            pid: _Scope(pid).commands(memory, wanted.thread_percentage or 100)
            for pid in (None, *self._pids)
        }
        batch[None] |= {
            "set priority": f"set_default_client_priority {PRIORITIES.index(priority)}",
            "priority": "get_default_client_priority",
            "servers": "get_server_list",
        }
        for pid in self._pids:
            if not sets_servers:
                batch[pid] = {key: each for key, each in batch[pid].items() if each[:3] == "get"}
            batch[pid] |= {"state": f"get_server_status {pid}", "clients": f"get_client_list {pid}"}
        commands = [command for scope in batch.values() for command in scope.values()]
        answers = iter(await self._pipe.ask(*commands, deadline=PROBE_DEADLINE))
        replies = {pid: {key: next(answers) for key in scope} for pid, scope in batch.items()}

        self._pids = _server_pids(replies[None]["servers"])
        if any(reply["memory"][:1].isdigit() for reply in replies.values()):
            self._limited = True
        return interpret(replies, wanted, self._total, self._last)


def interpret(
    replies: Mapping[int | None, Mapping[str, str]],
    wanted: Limits,
    total_mib: int,
    last: Reading | None,
) -> Reading:
    """Make a reading of the replies, by scope: None for the defaults, else a server's pid."""
    known = {server.pid: server for server in last.servers} if last else {}
    confirmed: dict[int | None, Limits | None] = {pid: s.limits for pid, s in known.items()}
    confirmed[None] = last.defaults if last else None

    after = {}
    repaired = []
    for pid, reply in replies.items():
        before = read_limits(reply["memory before"], reply["threads before"], wanted, total_mib)
        after[pid] = read_limits(reply["memory"], reply["threads"], wanted, total_mib)
        if before not in (None, wanted) and confirmed.get(pid) == wanted:
            repaired.append(f"{f'server {pid}' if pid else 'the defaults'} had drifted to {before}")

    servers = []
    for pid in _server_pids(replies[None]["servers"]):
        reply = replies.get(pid, {})
        limits = after.get(pid)
        state = reply.get("state", "")
        reports = state in (INITIALIZING, ACTIVE, FAULT)
        if not reports:
            state = INITIALIZING if limits is None else ACTIVE
        clients = parse_pids(reply.get("clients", ""))
        if limits is None and not clients and pid in known:
            clients = known[pid].clients  # a busy server says nothing, which is not "none"
        servers.append(Server(pid, state, limits, clients, reports))
    priority = {"0": PRIORITIES[0], "1": PRIORITIES[1]}.get(replies[None].get("priority", ""))
    has_limits = not replies[None]["memory"].startswith("Unknown command")
    defaults = after[None] or Limits()
    cannot_fork = "-1" in replies[None]["servers"].split()
    return Reading(
        wanted, defaults, tuple(servers), tuple(repaired), priority, has_limits, cannot_fork
    )
