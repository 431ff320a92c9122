"""A simulated CUDA process joins the daemon if there is one, and holds memory."""

import os
import select
import signal
import socket
from collections.abc import Callable

import msgspec

from mps_agent.linux import files, procfs, syscalls
from mps_agent.model.errors import AgentError
from mps_agent.model.limits import (
    MEMORY_VARIABLE,
    PIPE_VARIABLE,
    THREADS_VARIABLE,
    Limits,
    MemoryLimit,
    lowest,
)
from mps_agent.model.paths import GroupPaths
from mps_agent.rundir.status import read_status
from mps_agent.simulator.driver import Allocation, table


def hold(
    paths: GroupPaths,
    memory: MemoryLimit,
    uid: int,
    fault: bool,
    wedge: bool,
    linger: bool,
    say: Callable[[str], None],
) -> None:
    status = read_status(paths)
    if not (status.simulated and status.gpu.uuid and status.gpu.memory_mib):
        raise AgentError(
            f"{paths.name} is not a simulated group", "Start `mps-agent run --simulate`."
        )
    mib = memory.mib(status.gpu.memory_mib)
    pipe = os.environ.get(PIPE_VARIABLE, paths.pipe)

    with socket.socket(socket.AF_UNIX) as daemon:
        # Like CUDA, it carries on without limits when it finds no daemon.
        joined = daemon.connect_ex(f"{pipe}/control") == 0
        limits, server = _join(daemon, uid) if joined else (Limits(), -1)
        if limits.memory_mib and mib > limits.memory_mib:
            raise AgentError(
                f"simulated CUDA: out of memory, at the limit of {limits.memory_mib} MiB"
            )
        directory = table(paths.root, status.gpu.uuid)
        me = procfs.identify(os.getpid())
        assert me
        directory.mkdir(parents=True, exist_ok=True)
        files.replace(directory / str(me.pid), msgspec.json.encode(Allocation(me, mib, joined)))
        if wedge and joined:
            daemon.sendall(b"wedge\n")
        if fault and joined:
            daemon.sendall(b"fault\n")
        how = "through" if joined else "WITHOUT"
        say(f"simulated client {me.pid} holds {mib} MiB {how} MPS, with {limits}")
        if not joined:
            signal.pause()
        select.select([server], [], [])
    if linger:  # as a real process does until its next CUDA call, or if it catches the error
        files.remove(directory / str(me.pid))
        say("simulated CUDA: the MPS server is gone")
        signal.pause()
    raise AgentError("simulated CUDA: error 806, the MPS server is gone")


def _join(daemon: socket.socket, uid: int) -> tuple[Limits, int]:
    """Return the client's limits, and a descriptor that becomes readable when its server ends."""
    try:
        daemon.sendall(f"client {os.getpid()} {uid}\n".encode())
        code, *granted = daemon.makefile().readline().split() or ["805"]
        if code != "0":
            raise AgentError(f"simulated CUDA: error {code}, MPS takes no new client")
        server = syscalls.pidfd_open(int(granted[0]))
        if select.select([server], [], [], 0)[0]:
            raise ProcessLookupError
    except OSError:
        raise AgentError("simulated CUDA: error 805, the connection to MPS failed") from None
    # A client's own variables can only lower what the server grants.
    own = Limits.from_variables(os.getenv(MEMORY_VARIABLE), os.getenv(THREADS_VARIABLE))
    return lowest([Limits(int(granted[1]), int(granted[2])), own]).normal(), server
