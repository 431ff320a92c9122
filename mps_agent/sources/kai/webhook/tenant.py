"""Wires a new MPS pod to a group that is not chosen yet. It does no I/O.

A pod's spec cannot change later, but its annotations can. So variables and mounts refer to the
stamps that `stamp.py` adds once KAI has picked the GPU. Without them no container starts.
"""

import itertools
from collections.abc import Mapping

from mps_agent.inject import ContainerEdits
from mps_agent.k8s.names import DRIVER
from mps_agent.model.client_options import (
    ANNOTATIONS,
    SHARE_FRACTION_VARIABLE,
    SHARE_MIB_VARIABLE,
    ClientOptions,
)
from mps_agent.model.errors import UsageError
from mps_agent.model.limits import MEMORY_VARIABLE, THREADS_VARIABLE, Limits, refuse_tiny_share
from mps_agent.model.paths import PIPE_MOUNTS, SHM_MOUNT
from mps_agent.model.settings import WebhookSettings
from mps_agent.model.text import plain
from mps_agent.sources.kai import names
from mps_agent.sources.kai.request import (
    SHARE_CURE,
    ShareRequest,
    parse_request,
    sharing_keys,
    unknown_keys,
)
from mps_agent.sources.kai.sharing import flag, gpu_container, groups_of, misspelt_annotations
from mps_agent.sources.kai.webhook.patch import Json, PodPatch, from_annotation, value
from mps_agent.sources.kai.webhook.shm import choose_shm
from mps_agent.tenancy.containers import LIMIT_VARIABLES

_PIPE_VOLUME = {"name": names.VOLUME, "csi": {"driver": DRIVER, "readOnly": True}}
_PIPE_MOUNTS = [{"name": names.VOLUME, "mountPath": at, "readOnly": True} for at in PIPE_MOUNTS]
PLANNING_STAMPS = {
    SHARE_MIB_VARIABLE: names.SHARE_MIB_STAMP,
    SHARE_FRACTION_VARIABLE: names.SHARE_FRACTION_STAMP,
}


def has_gate(patch: PodPatch) -> bool:
    """Say whether something holds the pod's containers until MPS is up."""
    inits = (each.name for each in patch.pod.spec.init_containers)
    return _PIPE_VOLUME in patch.spec.get("volumes", []) or names.WAIT_CONTAINER in inits


def variables(thread_limit: bool, divided: bool) -> list[Json]:
    """Render a client's variables, which refer to the stamps."""
    stamps = {names.GROUP_VARIABLE: names.GROUP_STAMP}
    stamps[MEMORY_VARIABLE] = names.PROCESS_MEMORY_STAMP if divided else names.MEMORY_STAMP
    if thread_limit:
        stamps[THREADS_VARIABLE] = names.PROCESS_THREADS_STAMP if divided else names.THREADS_STAMP
    return [
        from_annotation(name, text) if name in stamps else value(name, text)
        for name, text in ContainerEdits(stamps, "pipe").env.items()
    ]


def mark_fraction(patch: PodPatch, container: Json) -> None:
    """Note in the spec, which cannot change, whether the pod asks by a fraction alone."""
    annotations = patch.pod.metadata.annotations
    name = container.get("name", "")
    sizes = (key.format(name) for key in (names.CONTAINER_REQUEST, names.CONTAINER_LIMIT))
    for each in patch.containers():
        if each is container and annotations.get(names.FRACTION) and not annotations.keys() & sizes:
            patch.put(each, "env", value(names.FRACTION_VARIABLE, "true"))
        else:
            patch.drop(each, "env", names.FRACTION_VARIABLE)


def wants_mps(patch: PodPatch, required: bool) -> bool:
    annotations = patch.pod.metadata.annotations
    asked = flag(annotations, names.MPS)
    if asked or not required or not sharing_keys(annotations):
        return bool(asked)
    if asked is False:
        patch.warnings.append('this namespace requires MPS for sharing pods, so mps is now "true"')
    patch.annotate(names.MPS, "true")
    return True


def mps_request(annotations: Mapping[str, str]) -> ShareRequest:
    request = parse_request(annotations)
    if request is None:
        raise UsageError('mps: "true" needs a share', SHARE_CURE)
    if request.devices > 1:
        raise UsageError(
            f"MPS cannot serve one process on {request.devices} GPUs",
            f"Remove {names.DEVICES}, or run without mps, in a namespace that does not require it.",
        )
    key = request.limit.key
    cure = 'It counts MiB, so 4 GiB is "4096".' if key == names.MEMORY else "Raise it."
    refuse_tiny_share(request.limit_mib, plain(key), cure)
    return request


def inject(patch: PodPatch, settings: WebhookSettings) -> None:
    pod = patch.pod
    request = mps_request(pod.metadata.annotations)
    options = ClientOptions.parse(pod.metadata.annotations, ANNOTATIONS)
    options.refuse_if_forbidden(settings.thread_limit_opt_out or not settings.thread_limit)
    options.per_process(Limits(request.limit_mib))
    warn_of_unknown_keys(patch)
    patch.warnings += map(str, itertools.islice(misspelt_annotations(pod), 4))
    if pod.spec.node_name:
        raise UsageError("an MPS pod cannot set nodeName: KAI must place it", "Use a nodeSelector.")
    if groups_of(pod.metadata.labels, settings.group_label):
        raise UsageError(
            "an MPS pod cannot choose its GPU", f"Remove the label {settings.group_label}."
        )
    remove_stamps(patch)
    _confine(patch, settings.node_selector)

    container = patch.container(gpu_container(pod).name)
    patch.drop(patch.spec, "initContainers", names.WAIT_CONTAINER)  # as in a copy of such a pod
    patch.put(patch.spec, "volumes", _PIPE_VOLUME, "volume")
    for each in patch.containers():
        patch.mount(each, _PIPE_MOUNTS if each is container else [])
    may_lose_shm = choose_shm(patch, container, settings.shared_shm)
    ours = variables(settings.thread_limit and options.thread_limit, options.processes > 1)
    _note_replaced(patch, container, ours, may_lose_shm)
    mark_fraction(patch, container)
    ours += [from_annotation(name, stamp) for name, stamp in PLANNING_STAMPS.items()]
    ours += [value(name, text) for name, text in options.priority_variables.items()]
    for variable in ours:
        patch.put(container, "env", variable, "variable")


def _note_replaced(patch: PodPatch, container: Json, ours: list[Json], may_lose_shm: bool) -> None:
    """Note what the pod is about to lose. A warning may reach only a controller."""
    limits = {each["name"]: each for each in ours if each["name"] in LIMIT_VARIABLES}
    lost = [v["name"] for v in container.get("env", []) if limits.get(v.get("name"), v) != v]
    lost += [SHM_MOUNT] if may_lose_shm else []
    noted = patch.pod.metadata.annotations.get(names.REPLACED, "").split(",")  # by our first call
    if not set(lost) <= set(noted):
        patch.annotate(names.REPLACED, ",".join(dict.fromkeys(lost)))


def warn_of_unknown_keys(patch: PodPatch) -> None:
    """Beside a share that we can read, a newer KAI's annotation leaves the pod limited."""
    for key in unknown_keys(patch.pod.metadata.annotations):
        patch.warnings.append(f"mps-agent does not know {key}, and limits the pod without it")


def remove_stamps(patch: PodPatch) -> None:
    """Take from a new pod the stamps that its owner wrote."""
    for stamp in names.STAMPS:
        # The HAMi stamp may be our own, from an earlier call for this pod.
        if stamp in patch.pod.metadata.annotations and stamp != names.HAMI_STAMP:
            patch.warnings.append(f"mps-agent removed {stamp}, which it sets itself")
        patch.annotate(stamp, None)


def _confine(patch: PodPatch, selector: dict[str, str]) -> None:
    for key, wanted in selector.items():
        if patch.spec.setdefault("nodeSelector", {}).setdefault(key, wanted) != wanted:
            raise UsageError(
                f"MPS runs only on nodes with {key}={wanted}",
                f"Remove {key} from the nodeSelector.",
            )
