"""Supplies HAMi-core's limit to sharing pods that do not use MPS. Pure.

The library silently enforces nothing without its variable. A fraction is not a size until KAI has
picked the GPU, so its variables refer to a stamp, which allows 1 MiB until then.
"""

from collections.abc import Sequence

from mps_agent.errors import UsageError
from mps_agent.kube import names
from mps_agent.kube.pod import Pod
from mps_agent.kube.sharing import gpu_container, groups_of, parse_ask
from mps_agent.webhook.draft import Draft, from_annotation, value
from mps_agent.webhook.policy import Policy

VARIABLES = ("CUDA_DEVICE_MEMORY_LIMIT", "GPU_MEMORY_LIMIT")
UNTIL_KNOWN = "1m"


def opt_out(draft: Draft) -> None:
    """Two limiters in one process would each miscount the other's memory."""
    draft.annotate(names.ISOLATOR_INJECT, "false")


def inject(draft: Draft, policy: Policy) -> None:
    pod = draft.pod
    ask = parse_ask(pod.metadata.annotations)
    if ask is None:
        return
    container, needs_stamp = draft.container(gpu_container(pod).name), False
    for name in VARIABLES:
        ours = from_annotation(name, names.HAMI_STAMP)
        ours = value(name, f"{ask.memory_mib}m") if ask.memory_mib else ours
        own = [v for v in container.get("env", []) if v.get("name") == name and v.get("value")]
        if own and own[-1] != ours:
            draft.warnings.append(f"the container keeps its own {name}, whatever its share")
        # KAI's own reference to a ConfigMap is optional, and so can leave the variable unset.
        draft.put(container, "env", own[-1] if own else ours)
        needs_stamp |= not own and not ask.memory_mib
    if needs_stamp and (pod.spec.node_name or groups_of(pod.metadata.labels, policy.group_label)):
        raise UsageError(
            f"the limit for {names.FRACTION} is known only when KAI picks the GPU. Remove nodeName "
            f"and the label {policy.group_label}, or ask for {names.MEMORY}."
        )
    draft.annotate(names.HAMI_STAMP, UNTIL_KNOWN if needs_stamp else None)


def awaits_stamp(pod: Pod) -> bool:
    return names.HAMI_STAMP in pod.metadata.annotations


def stamp(draft: Draft, totals_mib: Sequence[int]) -> None:
    """One limit covers all of a pod's GPUs, so the smallest of them sets it."""
    if ask := parse_ask(draft.pod.metadata.annotations):
        draft.annotate(names.HAMI_STAMP, f"{ask.on(min(totals_mib)).memory_mib}m")
