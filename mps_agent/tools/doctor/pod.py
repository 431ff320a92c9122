"""Explains why a pod waits or has no limit. It does no I/O."""

import contextlib
import re
from collections.abc import Iterator, Sequence

from msgspec import Struct

from mps_agent.k8s.pod import Pod, PodEvent
from mps_agent.model.codes import Code
from mps_agent.model.errors import UsageError
from mps_agent.model.status import GroupStatus, TenantStatus, Violation
from mps_agent.sources.kai import names
from mps_agent.sources.kai.request import sharing_keys
from mps_agent.sources.kai.sharing import (
    asked_for_mps,
    gpu_container,
    is_wired,
    stamped_share,
    wired_options,
)
from mps_agent.tools.doctor.findings import (
    Diagnosis,
    Finding,
    error,
    of_violation,
    warning,
)
from mps_agent.tools.doctor.kai import NOT_WIRED, check_pod

# These errors leave the share in force.
_BESIDE_THE_SHARE = {"over-share", "borrowed", "oversubscribed", "client-cap"}
_GATE_CURE = "It starts by itself once its group is ready. If that lasts, tell an operator."
_NOT_YET = ("PodInitializing", "ContainerCreating")


class Evidence(Struct, frozen=True):
    """All that could be read about one pod."""

    pod: Pod
    events: Sequence[PodEvent] = ()  # its warnings, oldest first
    group: GroupStatus | None = None
    group_findings: Sequence[Finding] = ()
    unread: Sequence[str] = ()  # why something is missing here
    of_kai: Sequence[Finding] = ()  # what KAI's settings hold against it
    has_no_group: bool = False  # the cluster was asked, and lists none for this pod
    unscheduled: Finding | None = None  # why it has no node, where its request shows that

    @property
    def tenants(self) -> list[TenantStatus]:
        tenants = self.group.tenants if self.group else ()
        return [each for each in tenants if f"{each.namespace}/{each.name}" == str(self.pod)]

    @property
    def violations(self) -> list[Violation]:
        found = self.group.present_violations if self.group else ()
        return [each for each in found if f"{each.namespace}/{each.pod}" == str(self.pod)]


def explain(evidence: Evidence) -> Diagnosis:
    pod = evidence.pod
    unlimited = list(_why_no_limit(evidence))
    waits = list(_why_it_waits(evidence)) if pod.status.phase == "Pending" else []
    findings = [*unlimited, *check_pod(pod), *evidence.of_kai]
    # The scheduler's own message says no more than that the pod has no node.
    is_explained = any(each.severity == "error" and each.id != "no-mps" for each in findings)
    findings += (each for each in waits if not (is_explained and each.id == "unscheduled"))
    if pod.finished:
        message = f"it has ended ({pod.status.phase}) {pod.status.message}".strip()
        findings.append(warning("ended", message, f"`kubectl mps events {pod}` has its past."))
    elif not unlimited:
        findings += [*_of_tenant(evidence), *evidence.group_findings, *_why_it_restarts(pod)]
    findings += _of_events(evidence, {finding.id for finding in findings})
    cure = "Run `doctor` again once that can be read, for a full report."
    findings += [warning("not-checked", why, cure) for why in evidence.unread]

    errors = {finding.id for finding in findings if finding.severity == "error"}
    in_doubt = bool(errors - _BESIDE_THE_SHARE) and not (pod.finished or waits)
    given = evidence.tenants[0].share if evidence.tenants else stamped_share(pod)
    limits = None if unlimited or in_doubt else given
    where = f" on {evidence.group.full_name}" if evidence.group else ""
    parts = max([wired_options(pod).processes, *(each.processes for each in evidence.tenants)])
    how = f"divided among {parts} processes" if parts > 1 else "for each process"
    share = f"{limits or 'its share'} {how}{where}{_burst(evidence.tenants)}"
    if pod.finished or waits:
        outcome = "has ended" if pod.finished else "has not started"
    elif unlimited:
        outcome = "has no MPS limit"
    elif in_doubt:
        outcome = f"cannot count on its share{where} until the errors above are fixed"
    elif any(tenant.mps_observed for tenant in evidence.tenants) and not evidence.unread:
        outcome = f"gets {share}"
    elif evidence.unread:
        outcome = f"is set up for {share}. Whether it uses MPS could not be checked"
    else:
        outcome = f"is set up for {share}, but no process of it has been seen to use MPS"
    return Diagnosis(
        place="pod",
        ok=not errors,
        summary=f"Pod {pod} {outcome}.",
        limits=limits,
        findings=sorted(findings, key=lambda each: each.severity),
    )


def _burst(tenants: Sequence[TenantStatus]) -> str:
    if tenants and tenants[0].booked_mib != tenants[0].share.memory_mib:
        return f"; only its request of {tenants[0].booked_mib} MiB is set aside for it"
    return ""


def _why_no_limit(evidence: Evidence) -> Iterator[Finding]:
    pod = evidence.pod
    containers = pod.all_containers
    is_listed = any(each.mps for each in evidence.tenants) or evidence.violations
    if is_listed and not asked_for_mps(pod):
        return  # another source than KAI gave it its share
    if evidence.tenants and not (sharing_keys(pod.metadata.annotations) or asked_for_mps(pod)):
        message = "it has several whole GPUs, and so runs without MPS"
        yield warning("whole-gpus", message, "Nothing is needed, since it shares none of them.")
        return
    if asked_for_mps(pod):
        if not is_wired(pod):
            yield NOT_WIRED
        elif evidence.has_no_group and names.GROUP_STAMP in pod.metadata.annotations:
            message = "its reservation is gone, and with it the MPS daemon"
            yield error("no-reservation", message, "Delete the pod.")
    elif sharing_keys(pod.metadata.annotations):
        cure = 'Create it again with the annotation mps: "true".'
        yield error("no-mps", "it shares a GPU, but does not ask for MPS", cure)
    else:
        # The device plugin's resource can have any name, so only its node can rule one out.
        resources = {name for each in containers for name in each.resources.limits if "/" in name}
        ours = any(name.startswith("mps-agent.io/") for name in resources)
        resources |= {claim.name for claim in pod.spec.resource_claims}  # and so can a claim
        ruled_out = pod.status.phase == "Running" and not evidence.unread
        if ours and ruled_out and evidence.has_no_group:
            message = "it holds units of the device plugin, but no agent lists it as a tenant"
            yield error("not-a-tenant", message, "Check the plugin's pod on its node.")
        elif not ours and (ruled_out or not resources - {"nvidia.com/gpu"}):
            cure = (
                'Give it gpu-fraction and mps: "true", a claim of the class mps-agent.io, or a '
                "resource of the device plugin."
            )
            yield error("no-share", "it asks for no share of a GPU that mps-agent serves", cure)


def _why_it_waits(evidence: Evidence) -> Iterator[Finding]:
    pod = evidence.pod
    describe = f"Read `kubectl describe pod -n {pod.metadata.namespace} {pod.metadata.name}`."
    if not pod.spec.node_name:
        # KAI then writes PodBound=True all the same, so only this Event tells.
        if failed := [event.message for event in evidence.events if event.reason == "BindingError"]:
            cure = "KAI goes on trying. If that lasts, have an operator run `kubectl mps doctor`."
            yield error("binding-error", f"KAI could not bind it: {failed[-1]}", cure)
            return
        if evidence.unscheduled:
            yield evidence.unscheduled
            return
        said = (c.message for c in pod.status.conditions if c.type == "PodScheduled")
        message = f"it has no node: {next(said, '') or 'no scheduler has placed it yet'}"
        yield error("unscheduled", message, "Free a share, ask for less, or check the scheduler.")
        return
    for container in [*pod.status.init_container_statuses, *pod.status.container_statuses]:
        waiting = container.state.get("waiting")
        if isinstance(waiting, dict) and waiting.get("reason") not in _NOT_YET:
            why = ": ".join(str(waiting[key]) for key in ("reason", "message") if key in waiting)
            yield error("container-waits", f"container {container.name} waits: {why}", describe)
            return
    if refusals := [e.message for e in evidence.events if _is_our_refusal(e)]:
        yield error("gate", f"the gate holds it: {refusals[-1]}", _GATE_CURE)
        return
    last = f"; its last warning is: {evidence.events[-1].message}" if evidence.events else ""
    yield error("starting", f"its node has not started it yet{last}", describe)


def _why_it_restarts(pod: Pod) -> Iterator[Finding]:
    """Yield the containers of a running pod that the runtime does not start again."""
    for name, _, why in pod.cannot_start_again:
        cure = "If its GPU has no MPS daemon, it starts by itself once that is back."
        yield error("container-waits", f"container {name} cannot start again: {why}", cure)


def _is_our_refusal(event: PodEvent) -> bool:
    """Say whether the kubelet quotes our CSI driver. Its Event has no field for the volume."""
    return event.reason == "FailedMount" and f'volume "{names.VOLUME}' in event.message


def _of_tenant(evidence: Evidence) -> Iterator[Finding]:
    group = evidence.group
    if group is None:
        return
    yield from map(of_violation, evidence.violations)
    uid = _uid(evidence.pod)
    served = group.servers[0].uid if group.servers and group.clients else None
    if not group.multi_user and None not in (uid, served) and uid != served:
        message = f"it runs as uid {uid}, and its CUDA calls wait while uid {served} uses the GPU"
        yield error("uid-must-wait", message, Code.UID_MUST_WAIT.cure)


def _uid(pod: Pod) -> int | None:
    with contextlib.suppress(UsageError):
        return pod.uid_of(gpu_container(pod))
    return pod.spec.security_context.run_as_user


def _of_events(evidence: Evidence, known: set[str]) -> Iterator[Finding]:
    """Yield mps-agent's own warnings. They may be over, so live status is believed before them."""
    live = evidence.group is not None and not evidence.unread
    latest = {event.reason: event for event in evidence.events if event.reason.startswith("Mps")}
    for reason, event in latest.items():
        id = re.sub(r"(?<=.)([A-Z])", r"-\1", reason.removeprefix("Mps")).lower()
        code = Code.of(reason.removeprefix("Mps"))
        lasts = bool(code.cure and not code.message)
        if id not in known and (lasts or not live):
            cure = code.cure if lasts else "That may be over. Run `doctor` again to find out."
            yield warning(id, f"at {event.last_timestamp}: {event.message}", cure)
