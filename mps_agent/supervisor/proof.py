"""Decides what a canary proves about a GPU's limits. It does no I/O.

A limit that reads back may still be ignored by CUDA. So once for each GPU, driver, agent version
and boot, a canary with a small share tries to exceed it.
"""

from mps_agent.model.gpu import Gpu, least_threads
from mps_agent.model.limits import Limits
from mps_agent.model.status import Verdict, driver_has_memory_limits
from mps_agent.mps.canary import EXCESS_MIB, Outcome

SHARE_MIB = 768  # a context has been seen to take 520 of them
SHARE_THREADS = 25
SPARE_MIB = 2048  # for the canary's context, and for its allocation in case that succeeds
IGNORED_AFTER = 2  # canaries in a row
NO_SERVER = "no server has started yet"
TURNED_OFF = "wedge_recovery is off, so no canary runs"


def share_for(gpu: Gpu, ceiling: Limits) -> Limits:
    """Return the canary's share. It is well below the ceiling, which could otherwise refuse it."""
    memory = min(SHARE_MIB, (ceiling.memory_mib or gpu.memory_mib) // 2)
    return Limits(memory, max(SHARE_THREADS, least_threads(gpu.sms)))


def obstacle(gpu: Gpu, spare_mib: int | None) -> str | None:
    """Say why a canary could prove nothing now, or might take memory that a tenant needs."""
    if not driver_has_memory_limits(gpu.driver_version):
        return "this driver has no memory limits"
    if spare_mib is None:
        return "NVML does not say whether the GPU has memory to spare"
    return None if spare_mib >= SPARE_MIB else f"the GPU has less than {SPARE_MIB} MiB to spare"


def judge(outcome: Outcome, share: Limits, gpu: Gpu) -> tuple[Verdict, str]:
    """Return what one canary suggests, and the evidence."""
    if outcome.hung or outcome.error:
        return Verdict.UNPROVED, outcome.error or "the canary hung"
    tried = f"{(share.memory_mib or 0) + EXCESS_MIB} MiB"
    who = f"a client with {share}"
    if outcome.exceeded_its_share:
        return Verdict.IGNORED, f"{who} was given {tried}"
    # The driver rounds a percentage up to whole groups of SMs, so only nearly all are too many.
    if gpu.sms and (share.thread_percentage or 100) <= 50 and outcome.sms >= 0.9 * gpu.sms:
        return Verdict.IGNORED, f"{who} was given {outcome.sms} of {gpu.sms} SMs"
    saw = f"saw {outcome.free_mib} MiB free and {outcome.sms} SMs"
    return Verdict.PROVED, f"{who} {saw}, and was refused {tried}"
