"""Finds the settings of KAI, and of a pod, under which KAI and MPS do not meet."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping

from msgspec import Struct, field
from msgspec.structs import replace

from mps_agent.k8s.api import Api, ApiError
from mps_agent.k8s.nodes import Node
from mps_agent.k8s.pod import Metadata, Pod
from mps_agent.model.text import listing
from mps_agent.sources.kai import names
from mps_agent.sources.kai.request import quoted, sharing_keys
from mps_agent.sources.kai.sharing import asked_for_mps, is_wired, misspelt_annotations
from mps_agent.tools.doctor.findings import Finding, error, warning

_NV_FRACTIONS = error(
    "nv-fractions",
    "KAI's NvFractions mode runs its own MPS daemon, which competes with mps-agent's for each GPU",
    "Set KAI's global.gpuSharingMode to NonMemoryEnforced or HamiCore, or uninstall mps-agent.",
)
_SHARING_OFF = error(
    "sharing-off",
    "KAI's GPU sharing is off, so it refuses every pod that asks for a share",
    "Set KAI's global.gpuSharing=true, or from 0.18 its global.gpuSharingMode=NonMemoryEnforced.",
)
NOT_WIRED = error(
    "not-wired",
    "it asks for MPS, but was created while mps-agent's webhook was not installed, or in a "
    "namespace that the webhook leaves out",
    "Delete it, and create it again.",
)
_QUOTA = "so pods that cannot be preempted, such as a Deployment's, stay Pending"
_QUOTA_CURE = "Set spec.resources.gpu.quota on the pods' queue, and on its parents."


class _Global(Struct, frozen=True, rename="camel"):
    gpu_sharing_mode: str | None = None


class _Admission(Struct, frozen=True, rename="camel"):
    gpu_sharing: bool | None = None  # before KAI 0.18, which has a mode instead


class _KaiConfigSpec(Struct, frozen=True):
    global_: _Global = field(default=_Global(), name="global")
    admission: _Admission = _Admission()

    @property
    def sharing_mode(self) -> str | None:
        is_off = self.admission.gpu_sharing is False
        return self.global_.gpu_sharing_mode or ("Disabled" if is_off else None)


class _KaiConfig(Struct):
    spec: _KaiConfigSpec = _KaiConfigSpec()


async def check_installed(api: Api) -> list[Finding]:
    """Look for the API of KAI's queues, which every user may discover."""
    with contextlib.suppress(ApiError):
        if await api.get("/apis/scheduling.run.ai", bytes) is None:
            message = "KAI Scheduler is not installed, so no pod with mps gets a GPU"
            cure = "Install KAI. Or set the chart's kai.enabled=false, and use DRA or the plugin."
            return [error("no-kai", message, cure)]
    return []


async def check_sharing_mode(api: Api) -> list[Finding]:
    """Read KAI's Config object, which an older KAI does not have."""
    try:
        configs = await api.list_all("/apis/kai.scheduler/v1/configs", _KaiConfig)
    except ApiError as failure:
        if failure.status == 404:
            return []
        message = f"KAI's GPU sharing mode cannot be read ({failure})"
        return [warning("not-checked", message, "Make sure that it is not NvFractions.")]
    modes = {config.spec.sharing_mode for config in configs.items}
    findings = {"NvFractions": _NV_FRACTIONS, "Disabled": _SHARING_OFF}
    return [finding for mode, finding in findings.items() if mode in modes]


class _Quota(Struct, frozen=True):
    quota: float = 0  # -1 is no limit


class _QueueResources(Struct, frozen=True):
    gpu: _Quota = _Quota()


class _QueueSpec(Struct, frozen=True, rename="camel"):
    parent_queue: str = ""
    resources: _QueueResources = _QueueResources()


class _Queue(Struct):
    metadata: Metadata
    spec: _QueueSpec = _QueueSpec()


async def _queues(api: Api) -> dict[str, _QueueSpec]:
    """Read KAI's queues. A pod's owner may not, and then has the scheduler's own message."""
    with contextlib.suppress(ApiError):
        found = await api.list_all("/apis/scheduling.run.ai/v2/queues", _Queue)
        return {queue.metadata.name: queue.spec for queue in found.items}
    return {}


def _without_quota(name: str, queues: Mapping[str, _QueueSpec]) -> str | None:
    """Name the queue, or the first of its parents, that has no quota of GPUs."""
    for _ in queues:  # bounded, since the parents could form a circle
        if name not in queues:
            break
        if not queues[name].resources.gpu.quota:
            return name
        name = queues[name].parent_queue
    return None


async def check_quotas(api: Api) -> list[Finding]:
    queues = await _queues(api)
    parents = {queue.parent_queue for queue in queues.values()}
    if queues and all(_without_quota(name, queues) for name in queues.keys() - parents):
        return [warning("no-quota", f"no queue of KAI has a quota of GPUs, {_QUOTA}", _QUOTA_CURE)]
    return []


async def check_placement(api: Api, pod: Pod) -> list[Finding]:
    """Say what keeps KAI from placing a sharing pod, apart from a lack of room."""
    if pod.spec.node_name or not sharing_keys(pod.metadata.annotations):
        return []
    if not pod.status.conditions and (absent := await check_installed(api)):
        return absent
    asks_by_size = not pod.metadata.annotations.get(names.FRACTION)
    findings = await check_memory_labels(api, pod) if asks_by_size else []
    own = pod.metadata.labels.get("kai.scheduler/queue", "default-queue")
    if name := _without_quota(own, await _queues(api)):
        message = f"KAI's queue {quoted(name)} has no quota of GPUs, {_QUOTA}"
        findings.append(warning("no-quota", message, _QUOTA_CURE))
    return findings


async def check_memory_labels(api: Api, pod: Pod | None = None) -> list[Finding]:
    """Name the GPU nodes on which KAI places no pod that asks by size, as this one may."""
    nodes: list[Node] = []
    with contextlib.suppress(ApiError):
        nodes = (await api.list_all("/api/v1/nodes", Node, resourceVersion="0")).items
    wanted = pod.spec.node_selector.items() if pod else {}.items()
    eligible = [
        node.metadata
        for node in nodes
        if node.status.allocatable.get("nvidia.com/gpu", "0") != "0"
        if wanted <= node.metadata.labels.items()
    ]
    bare = [node.name for node in eligible if names.NODE_GPU_MEMORY not in node.labels]
    if not bare:
        return []
    message = (
        f"KAI places no pod with {names.MEMORY} on {listing(bare)}, for want of the node label "
        f"{names.NODE_GPU_MEMORY}"
    )
    cure = "Install NVIDIA's GPU Feature Discovery, or set that label to the MiB of one GPU."
    make = error if pod and len(bare) == len(eligible) else warning
    return [make("no-memory-label", message, cure)]


async def check_pods(api: Api) -> list[Finding]:
    """Find the pods that no agent reports, since they have missed the webhook or misspell a key."""
    unfinished = "status.phase!=Succeeded,status.phase!=Failed"
    found = await api.list_pods(fieldSelector=unfinished, resourceVersion="0")
    pods = defaultdict(list)
    for pod in filter(asked_for_mps, found.items):
        for finding in (*_check_spelling(pod), *([] if is_wired(pod) else [NOT_WIRED])):
            pods[finding].append(pod)
    return [replace(f, message=f"{listing(own)}: {f.message}") for f, own in pods.items()]


def _check_spelling(pod: Pod) -> Iterator[Finding]:
    return (warning("unknown-annotation", e.cause, e.cure) for e in misspelt_annotations(pod))


def check_pod(pod: Pod) -> Iterator[Finding]:
    yield from _check_spelling(pod)
    if not asked_for_mps(pod):
        return
    if any(key.endswith(names.BOUND_DEVICES_SUFFIX) for key in pod.metadata.annotations):
        yield _NV_FRACTIONS
    # The scheduler's name is a setting of KAI's, so a pod that has a group is not doubted.
    scheduler = pod.spec.scheduler_name
    stamped = names.GROUP_STAMP in pod.metadata.annotations
    if not (stamped or "kai" in scheduler or "runai" in scheduler):
        message = f"its scheduler is {quoted(scheduler)}, and only KAI gives an MPS pod a GPU"
        yield warning("not-kai", message, "Create it again with schedulerName: kai-scheduler.")
