"""These measurements give the figures that users ask for first, and those the agent relies on.

Each returns its value and the evidence, or raises AgentError where it has no value.
"""

import statistics
from collections.abc import Mapping

from mps_agent.linux.clock import clock
from mps_agent.model.errors import AgentError
from mps_agent.model.limits import Limits
from mps_agent.model.status import State
from mps_agent.rundir.status import read_status
from mps_agent.supervisor.proof import SHARE_MIB
from mps_agent.supervisor.wedge import CANARY_DEADLINE
from mps_agent.tools.verify.checks import memory_outcome
from mps_agent.tools.verify.scratch import (
    CEILING,
    PLENTY_MIB,
    Client,
    CudaError,
    ScratchGroup,
    await_condition,
)

Figure = tuple[float, str]
BLOCKS_PER_SM = 8  # of 256 threads each, which fills an SM
_LAUNCHES = 50
_RUNS = 5


def recovery_time(scratch: ScratchGroup) -> Figure:
    """Time from a daemon's death under a working client to a new client's first kernel."""

    def serves() -> bool:
        # With the old server still there the group may be degraded, and yet take clients.
        status = read_status(scratch.paths)
        return status.state in (State.READY, State.DEGRADED) and status.limits == CEILING

    scratch.start_agent()
    with scratch.client() as running:
        running.load_kernel()
        running.work(scratch.sms)
        began = clock()
        scratch.kill_daemon()
        await_condition(serves, lambda: "the new daemon's limits are not read back")
        daemon_seconds = clock() - began
        with scratch.client() as new:
            new.load_kernel()
            seconds = clock() - began
            capped, text = memory_outcome(new.fill(PLENTY_MIB))
        if not capped:
            raise AgentError(f"the new client is not limited: {text}")
        try:
            fate = f"went on, with at most {running.rest() * 1000:.0f} ms between kernels"
        except CudaError as error:
            fate = f"failed: {error}"
    return seconds, f"a new daemon served after {daemon_seconds:.2f} s; the working client {fate}"


def slowdown_unlimited(scratch: ScratchGroup) -> Figure:
    """Slowdown beside a busy neighbour, with no thread limits."""
    return _slowdown(scratch, 100)


def slowdown_limited(scratch: ScratchGroup) -> Figure:
    """Slowdown beside a busy neighbour, with 50% of the threads each."""
    return _slowdown(scratch, 50)


def slowdown_low_priority(scratch: ScratchGroup) -> Figure:
    """Slowdown beside a busy neighbour of below-normal priority, with no thread limits."""
    return _slowdown(scratch, 100, {"CUDA_MPS_CLIENT_PRIORITY": "1"})


def canary_time(scratch: ScratchGroup) -> Figure:
    """Time that the canary takes on a healthy server."""
    scratch.start_agent()
    began = clock()
    with scratch.client():
        return clock() - began, f"the agent takes {CANARY_DEADLINE:g} s for a hang"


def canary_memory(scratch: ScratchGroup) -> Figure:
    """GPU memory of a client that only makes a context, as the canary does."""
    scratch.start_agent()
    with scratch.client() as client:
        return _held_by(scratch, client), f"the canary's share is at most {SHARE_MIB} MiB"


def excess_at_limit(scratch: ScratchGroup) -> Figure:
    """NVML's figure for a client at out-of-memory, less its limit."""
    scratch.start_agent()
    with scratch.client() as client:
        client.fill(PLENTY_MIB)
        held = _held_by(scratch, client)
    excess = held - (CEILING.memory_mib or 0)
    verdict = "would be" if excess > 0 else "is not"
    return excess, f"NVML shows {held} MiB, so a pod at its limit {verdict} `over_share`"


UNITS = {
    recovery_time: "s",
    slowdown_unlimited: "x",
    slowdown_limited: "x",
    slowdown_low_priority: "x",
    canary_time: "s",
    canary_memory: "MiB",
    excess_at_limit: "MiB",
}


def _held_by(scratch: ScratchGroup, client: Client) -> int:
    if not (held := scratch.usage().mps_clients.get(client.pid)):
        raise AgentError("NVML shows no memory for a client; this needs the host's PID namespace")
    return held


def _slowdown(
    scratch: ScratchGroup, percentage: int, neighbours_env: Mapping[str, str] = {}
) -> Figure:
    """Compare a client's speed beside a neighbour with its speed alone, under the same limit."""
    blocks = BLOCKS_PER_SM * scratch.sms

    def milliseconds(client: Client) -> float:
        # The median leaves out the first run, in which the GPU's clock is still rising.
        runs = [client.time_kernels(blocks, _LAUNCHES) for _ in range(_RUNS)]
        return 1000 * statistics.median(runs) / _LAUNCHES

    scratch.start_agent(Limits(CEILING.memory_mib, percentage))
    with scratch.client() as client:
        client.load_kernel()
        alone = milliseconds(client)
        with scratch.client(neighbours_env) as neighbour:
            neighbour.load_kernel()
            neighbour.work(4 * blocks)  # more than the GPU holds, so it always has blocks waiting
            beside = milliseconds(client)
            neighbour.rest()  # raises if the neighbour failed, and so was not busy throughout
    if not alone:
        raise AgentError("the GPU's clock gives no time for the kernels")
    return beside / alone, (
        f"on {client.sms} of {scratch.sms} SMs a kernel takes {alone:.2f} ms alone, "
        f"and {beside:.2f} ms beside the neighbour"
    )
