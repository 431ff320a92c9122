"""This module finds what a group's status alone shows to be wrong. It does no I/O."""

from collections.abc import Iterator

from mps_agent.model.gpu import too_few_sms
from mps_agent.model.limits import CONTEXT_MIB
from mps_agent.model.reasons import Code
from mps_agent.model.status import GroupStatus, State
from mps_agent.tools.doctor.findings import Finding, error, of_violation, warning


def check_status(status: GroupStatus) -> Iterator[Finding]:
    name = status.full_name
    if status.simulated:
        yield warning("simulated", "nothing real is limited", "Run without --simulate.")
    if (access := status.gpu.access) and access.problem:
        if status.reason_code != Code.NO_GPU_ACCESS:
            yield error("gpu-access", access.problem, access.cure)
    elif access and access.warning:
        yield warning("gpu-access", access.warning, access.cure)
    if status.state is State.STOPPED:
        yield warning("stopped", "its GPU has no limits", status.advice)
    elif status.state is not State.READY:
        id = Code.of(status.reason_code).finding or status.state.value
        yield error(id, f"{status.state}: {status.reason or 'in passing'}", status.advice)
    yield from map(of_violation, status.present_violations)
    if status.state not in (State.READY, State.DEGRADED):
        return
    memory = status.wanted_limits.memory_mib
    if memory is None and status.tenants_known is None:
        cure = f"Set memory_limit, or run `mps-agent limits {name} --memory-limit Q`."
        yield warning("no-limit", "a client can take all of the GPU's memory", cure)
    elif memory and memory <= CONTEXT_MIB:
        message = f"a CUDA context alone can take the limit of {memory} MiB"
        yield warning("tiny-limit", message, "Raise the limit.")
    if why := too_few_sms(status.wanted_limits.thread_percentage, status.gpu.sms):
        yield error("too-few-threads", why.cause, why.cure)
    if status.shortfall_mib:
        message = f"its pods' requests exceed the usable memory by {status.shortfall_mib} MiB"
        yield warning("shortfall", message, "Set a headroom, or ask for less.")
    if staying := status.staying:
        message = f"{status.replaced_pod or 'its agent'} serves on after SIGTERM: {staying.message}"
        yield warning("upgrade-waits", message, staying.cure)
    elif status.awaits_successor:  # an agent that does not say why
        message = f"the pod that replaces {status.replaced_pod} has not taken over"
        cure = "If that lasts, read the new pod's log and Events, and run `helm rollback`."
        yield warning("upgrade-waits", message, cure)
    if status.tenants_known is False:
        cure = "Check the API server, and the chart's RBAC."
        yield warning("tenants-unknown", "the ceiling does not follow the tenants", cure)
