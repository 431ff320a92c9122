"""Gives HAMi-core's limit to sharing pods that do not use MPS. It does no I/O.

The library silently enforces nothing without its variable. A fraction is not a size until KAI has
picked the GPU, so its variables refer to a stamp, which allows 1 MiB until then.
"""

from collections.abc import Sequence

from mps_agent.k8s.pod import Pod
from mps_agent.model.errors import UsageError
from mps_agent.model.settings import WebhookSettings
from mps_agent.sources.kai import names
from mps_agent.sources.kai.request import parse_request
from mps_agent.sources.kai.sharing import as_asked, gpu_container, groups_of
from mps_agent.sources.kai.webhook.patch import PodPatch, from_annotation, value
from mps_agent.sources.kai.webhook.tenant import mark_fraction, warn_of_unknown_keys

VARIABLES = ("CUDA_DEVICE_MEMORY_LIMIT", "GPU_MEMORY_LIMIT")
UNTIL_KNOWN = "1m"


def opt_out(patch: PodPatch) -> None:
    """Keep HAMi-core out of an MPS pod: two limiters would miscount each other's memory."""
    patch.annotate(names.ISOLATOR_INJECT, "false")


def inject(patch: PodPatch, settings: WebhookSettings) -> None:
    pod = patch.pod
    request = parse_request(pod.metadata.annotations)
    if request is None:
        return
    warn_of_unknown_keys(patch)
    container = patch.container(gpu_container(pod).name)
    mark_fraction(patch, container)
    needs_stamp = False
    for name in VARIABLES:
        ours = from_annotation(name, names.HAMI_STAMP)
        ours = value(name, f"{request.limit_mib}m") if request.limit_mib else ours
        own = [v for v in container.get("env", []) if v.get("name") == name and v.get("value")]
        if own and own[-1] != ours:
            patch.warnings.append(f"the container keeps its own {name}, whatever its share")
        # KAI's own reference to a ConfigMap is optional, and so can leave the variable unset.
        patch.put(container, "env", own[-1] if own else ours)
        needs_stamp |= not own and not request.limit_mib
    if needs_stamp and (pod.spec.node_name or groups_of(pod.metadata.labels, settings.group_label)):
        raise UsageError(
            f"the limit for {names.FRACTION} is known only when KAI picks the GPU",
            f"Remove nodeName and the label {settings.group_label}, or ask for {names.MEMORY}.",
        )
    patch.annotate(names.HAMI_STAMP, UNTIL_KNOWN if needs_stamp else None)


def awaits_stamp(pod: Pod) -> bool:
    return names.HAMI_STAMP in pod.metadata.annotations


def stamp(patch: PodPatch, totals_mib: Sequence[int]) -> None:
    """Stamp the limit. One limit covers all of a pod's GPUs, so the smallest of them sets it."""
    request = parse_request(as_asked(patch.pod))
    limit = f"{request.on(min(totals_mib)).memory_mib}m" if request else UNTIL_KNOWN
    patch.annotate(names.HAMI_STAMP, limit)
