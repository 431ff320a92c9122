"""Stamps group and share on an MPS pod as KAI labels it. It does no I/O.

KAI hides a refusal here, and tends to pick the same group again. So only what can never work is
refused; a group that is merely down is admitted, and the gate waits.
"""

from collections.abc import Sequence

from mps_agent.k8s.pod import Pod
from mps_agent.model.errors import UsageError
from mps_agent.model.limits import MEMORY_VARIABLE, THREADS_VARIABLE
from mps_agent.model.paths import check_group_name
from mps_agent.model.text import listing
from mps_agent.sources.kai import names
from mps_agent.sources.kai.sharing import (
    as_asked,
    asked_for_mps,
    ending,
    gpu_container,
    gpu_memory,
    is_ours,
    is_wired,
    thread_factor,
    thread_rule,
    whole_number,
    wired_options,
)
from mps_agent.sources.kai.webhook.patch import PodPatch
from mps_agent.sources.kai.webhook.tenant import (
    PLANNING_STAMPS,
    has_gate,
    mps_request,
    variables,
)


class NoMpsOnGpu(UsageError):
    """This GPU can take no MPS pod for as long as it has this reservation."""


def only_group(groups: Sequence[str]) -> str:
    if len(groups) > 1:
        raise UsageError(
            f"an MPS pod has one GPU, but its labels name the groups {listing(groups)}",
            "Remove the group labels that KAI did not write.",
        )
    return groups[0]


def usable_factor(wanted: float, reservation: Pod | None) -> float:
    """Return the thread factor for a new tenant of this reservation.

    A reservation keeps the factor that it started with. Its ceiling would never cover a stamp
    with a larger one, and the pod would wait at its gate for ever.
    """
    granted = thread_factor(reservation) if reservation else None
    return min(wanted, granted or wanted)


def resizing(pod: Pod, total_mib: int) -> str | None:
    """Say so if a pod gets less than it has booked, or more than it has asked for."""
    request = mps_request(as_asked(pod))
    given = request.on(total_mib, processes=wired_options(pod).processes).memory_mib or 0
    if (asked := request.request_mib(total_mib)) > given:
        why = "all that its GPU has for shares. To keep KAI from counting on more, label the node "
        why += f"{names.NODE_GPU_MEMORY}={total_mib}."
    elif (asked := request.limit_mib_on(total_mib)) < given:
        why = "which CUDA's contexts alone can take. Ask for more, or it will run out of memory."
    else:
        return None
    return f"The pod asks for {asked} MiB, and gets {given} MiB, {why}"


def stamp(patch: PodPatch, group: str, reservation: Pod | None, factor: float = 1) -> None:
    request = mps_request(as_asked(patch.pod))
    container = patch.container(gpu_container(patch.pod).name)
    options = wired_options(patch.pod)

    def has_variables(thread_limit: bool) -> bool:
        wanted = variables(thread_limit, divided=options.processes > 1)
        return all(each in container.get("env", []) for each in wanted)

    is_ready_for_stamps = is_wired(patch.pod) and has_gate(patch) and has_variables(False)
    if not (asked_for_mps(patch.pod) and is_ready_for_stamps):
        raise UsageError(
            "the pod is not wired to MPS: it was created before mps-agent was installed, or its "
            "annotations were changed afterwards",
            "Delete it and create it again.",
        )
    total = total_memory(group, reservation)
    assert reservation
    rule = thread_rule(reservation, factor)
    share = request.on(total, rule, options.processes)
    limits = share.variables()
    patch.annotate(names.GPU_STAMP, reservation.metadata.annotations.get(names.GPU_UUID))
    patch.annotate(names.GROUP_STAMP, check_group_name(group))
    patch.annotate(names.MEMORY_STAMP, limits[MEMORY_VARIABLE])
    # By the pod and not by today's policy, which may have changed since its creation.
    threads = limits[THREADS_VARIABLE] if has_variables(thread_limit=True) else None
    patch.annotate(names.THREADS_STAMP, threads)
    whole = whole_number(reservation.metadata.annotations, names.GPU_TOTAL) or total
    own = options.variables(share, whole, rule.least)
    for name, key in PLANNING_STAMPS.items():
        patch.annotate(key, own[name])
    if options.processes > 1:
        patch.annotate(names.PROCESS_MEMORY_STAMP, own[MEMORY_VARIABLE])
        patch.annotate(names.PROCESS_THREADS_STAMP, threads and own[THREADS_VARIABLE])


def total_memory(group: str, reservation: Pod | None) -> int:
    if reservation is None:
        raise UsageError(f"group {group} has no reservation pod", "KAI will try again.")
    if reservation.finished:
        raise NoMpsOnGpu(
            f"reservation {reservation} has ended ({ending(reservation)})",
            "mps-agent removes it, and KAI then makes a new one.",
        )
    if not is_ours(reservation):
        raise NoMpsOnGpu(
            f"reservation {reservation} does not run mps-agent: it is from before the install, or "
            "was made without the webhook",
            "mps-agent closes that GPU, so that KAI picks another. To give it MPS, run "
            f"`kubectl mps renew {group}`.",
        )
    total = gpu_memory(reservation)
    if total is None:
        raise UsageError(f"reservation {reservation} has not reported yet", "KAI will try again.")
    return total
