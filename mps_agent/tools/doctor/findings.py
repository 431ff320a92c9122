"""`doctor`'s findings, and those that a status shows. Scripts may rely on the ids."""

from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct

from mps_agent.model.codes import Code
from mps_agent.model.gpu import too_few_sms
from mps_agent.model.limits import CONTEXT_MIB, Limits
from mps_agent.model.status import GroupStatus, State, Violation
from mps_agent.model.text import count

# `node-agent` is the pod of the device plugin or of the DRA driver.
Place = Literal["host", "reservation", "node-agent", "node-service", "client", "cluster", "pod"]


class Finding(Struct, frozen=True):
    id: str
    severity: Literal["error", "warning"]
    message: str
    cure: str
    group: str | None = None


def error(id: str, message: str, cure: str) -> Finding:
    return Finding(id, "error", message, cure or Code.UNKNOWN.cure)


def warning(id: str, message: str, cure: str) -> Finding:
    return Finding(id, "warning", message, cure or Code.UNKNOWN.cure)


def of_violation(violation: Violation) -> Finding:
    return error(violation.kind.replace("_", "-"), violation.message, violation.cure)


class Diagnosis(Struct, frozen=True, kw_only=True):
    version: int = 1
    place: Place
    ok: bool
    summary: str
    limits: Limits | None = None  # a client's; None where it would not join MPS
    findings: list[Finding]


def tally(place: Place, checked: str, findings: Sequence[Finding]) -> Diagnosis:
    """Return a report that counts the findings, with the errors first."""
    errors = sum(each.severity == "error" for each in findings)
    counts = f"{count(errors, 'error')}, {count(len(findings) - errors, 'warning')}"
    return Diagnosis(
        place=place,
        ok=not errors,
        summary=f"Checked {checked}: {counts}.",
        findings=sorted(findings, key=lambda each: each.severity),
    )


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
    if status.lacks_headroom:
        message = f"its pods' requests exceed the usable memory by {status.shortfall_mib} MiB"
        yield warning("shortfall", message, "Set the headroom to auto, or ask for less.")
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
