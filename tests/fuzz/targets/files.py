"""This target reads our own files, and requests on `agent.sock`, as the commands and agents do.

An input's first byte chooses the reader, and the rest is the content.
"""

import asyncio
import contextlib
import json
import os
import socket
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from prometheus_client import generate_latest
from rich.console import Console

from mps_agent.cli import tables
from mps_agent.linux import files, procfs
from mps_agent.metrics import GroupCollector
from mps_agent.model.codes import Code
from mps_agent.model.errors import AgentError
from mps_agent.model.gpu import Binding, Gpu, GroupSettings, Setup
from mps_agent.model.limits import LimitRequest, Limits
from mps_agent.model.paths import GroupPaths, compute_mode_record, is_group_name
from mps_agent.mps.processes import find_leftovers
from mps_agent.nvml.device import ComputeMode, abandoned_modes
from mps_agent.nvml.inventory import renumber
from mps_agent.rundir import admin
from mps_agent.rundir.admin_server import AdminServer
from mps_agent.rundir.directory import GroupDirectory
from mps_agent.rundir.gate import gate_blocker, read_ceiling
from mps_agent.rundir.status import read_status, recorded_numbers
from mps_agent.simulator.driver import SimulatedGpus

STORED = Path(__file__).parents[2] / "contract/stored/4caba4b"
UUID, TOTAL = "GPU-5d1c90aa-73be-0f42-aaaa-000000000000", 15360
STORED_TIME = b"2026-12-25T12:32:13.686670Z"
STORED_UNIVERSE = json.loads((STORED / "processes.json").read_text())["universe"].encode()


@contextlib.contextmanager
def published(path, content):
    """Write a file as a live agent does, with a fresh heartbeat, or little of it would be read."""
    with contextlib.closing(files.LiveFile(path)) as file:
        file.write(content.replace(STORED_TIME, datetime.now(UTC).isoformat().encode()))
        yield


@contextlib.contextmanager
def listening(path):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen()
        yield


def in_range(limits):
    assert limits.memory_mib is None or limits.memory_mib >= 1
    assert limits.thread_percentage is None or 1 <= limits.thread_percentage <= 100


def status(paths, content):
    with published(paths.status, content):
        group = read_status(paths)
    assert group.name == paths.name and group.version == 1
    assert group.reason_code != Code.STATUS_UNREADABLE or "status.json" in group.reason
    msgspec.json.encode(group)
    console = Console(width=200, color_system=None)
    with console.capture() as shown:
        console.print(tables.detail([group]))
    metrics = generate_latest(GroupCollector(with_names=True, read=lambda: [group])).decode()
    assert (shown.get() + metrics).replace("\n", "").isprintable()


def ceiling(paths, content):
    with published(paths.ceiling, content), listening(paths.control_socket):
        found, blocker = read_ceiling(paths.pipe), gate_blocker(paths.pipe, Limits(1000, 10))
    assert found.open or (found.reason and blocker)
    if not blocker:
        assert found.version == 1 and (found.limits.thread_percentage or 100) >= 10


def orders(paths, content):
    paths.overrides.write_bytes(content)
    directory = GroupDirectory(paths, Binding(uuid=UUID), None)
    try:
        directory.take()
        directory.save_overrides()
    finally:
        directory.release()
    overrides = directory.overrides
    assert (overrides.version, overrides.gpu) == (1, UUID)
    in_range(overrides.limits(Limits(900, 30)))


def processes(paths, content):
    paths.processes.write_bytes(content.replace(STORED_UNIVERSE, procfs.pid_universe().encode()))
    found = find_leftovers(paths, held_since=0)
    assert (found.daemon, found.servers) == (None, [])  # No process here is a group's.


def binding(paths, content):
    paths.binding.write_bytes(content)
    gpus = [Gpu(n, f"{UUID[:-1]}{n}", "Tesla T4", TOTAL, None, (7, 5)) for n in range(2)]
    numbered = renumber(gpus, recorded_numbers(paths.root, simulated=False), len(gpus))
    assert {gpu.uuid for gpu in numbered} == {gpu.uuid for gpu in gpus}
    assert all(gpu.index >= 0 and is_group_name(f"gpu{gpu.index}") for gpu in numbered)
    if setup := GroupDirectory(paths, Binding(uuid=UUID), None).setup:
        assert all(limit is None or limit > 0 for limit in msgspec.structs.astuple(setup.limits))
        assert setup.gpu.uuid == UUID
        assert (setup.limits.thread_percentage or 1) <= 100


def compute_mode(paths, content):
    gpus = SimulatedGpus(paths.root, 1)
    (record := compute_mode_record(paths.root, UUID)).parent.mkdir()
    record.write_bytes(content)
    assert abandoned_modes(paths.root) in ([], [UUID])
    with contextlib.suppress(AgentError):
        ComputeMode(gpus, paths.root, UUID).restore()
    assert gpus.compute_mode(UUID) in range(4)  # NVML has four modes.


def request(paths, content):
    async def answer(request, progress):
        if isinstance(request, admin.Limit):
            in_range(LimitRequest.parse(request.memory, request.threads).on(TOTAL))
        return "done"

    async def converse():
        (server := AdminServer(paths.admin_socket)).listen(answer)
        reader, writer = await asyncio.open_unix_connection(paths.admin_socket, limit=1 << 20)
        try:
            writer.write(content + b"\n")
            async for line in reader:
                if (reply := msgspec.json.decode(line, type=admin.Reply)).exit_status is not None:
                    return reply
        finally:
            writer.close()
            server.close(unlink=True)
        raise AssertionError("the request got no answer")

    reply = asyncio.run(converse())
    assert reply.exit_status in (0, 2) and reply.message


READERS = status, ceiling, orders, processes, compute_mode, request, binding


def check(data):
    with tempfile.TemporaryDirectory(prefix="mps-", dir="/dev/shm") as root:
        os.chmod(root, 0o755)
        paths = GroupPaths(Path(root), "gpu0")
        paths.pipe.mkdir(parents=True)
        READERS[sum(data[:1]) % len(READERS)](paths, data[1:])


def seed(reader, content):
    return bytes([READERS.index(reader)]) + content


def stored(reader, old=b"", new=b""):
    """Make a seed from what the last release wrote, with one text replaced."""
    content = (STORED / f"{reader.__name__}.json").read_bytes()
    return seed(reader, content.replace(old, new))


_NEWER_FIELDS = b'"limits_verified_at":"2026-12-25T12:00:00Z","reason_code":"ControlPipeHeld"'
_SETUP = Setup(Gpu(0, UUID, "Tesla T4", TOTAL, None, (7, 5)), Limits(900, 30), GroupSettings())
SEEDS = [
    *map(stored, (status, ceiling, orders, processes)),
    stored(status, b'"servers":[]', b'"servers":[{"pid":7,"state":"ACTIVE"}],' + _NEWER_FIELDS),
    seed(binding, msgspec.json.encode(Binding(uuid=UUID, index=0))),
    seed(binding, msgspec.json.encode(Binding(uuid=UUID, index=0, owner="run", setup=_SETUP))),
    seed(compute_mode, b"0\n"),
    *(
        seed(request, msgspec.json.encode(each))
        for each in json.loads((STORED / "requests.json").read_text())
    ),
]
_NESTED = b'{"new":' + b"[" * 5000 + b"]" * 5000 + b","
FOUND = [
    stored(status, b'"memory_mib":2000', b'"memory_mib":%d' % 10**400),
    stored(status, b'"memory_mib":15360', b'"memory_mib":%d' % 10**400),
    stored(ceiling, b'"version":1', b'"version":1024'),
    stored(ceiling, b'{"version', _NESTED + b'"version'),
    stored(orders, b'"version":1', b'"version":11'),
    stored(orders, b'"value":800', b'"value":0'),
    stored(orders, b'"value":20', b'"value":101'),
    stored(processes, b'{"version', _NESTED + b'"version'),
    seed(compute_mode, b"1000\n"),
]
