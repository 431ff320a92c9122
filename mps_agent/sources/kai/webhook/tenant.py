"""This module wires a new MPS pod to a group that is not chosen yet. It does no I/O.

A pod's spec cannot change later, but its annotations can. So variables and mounts refer to the
stamps that `stamp.py` adds once KAI has picked the GPU. Without them no container starts.
"""

from collections.abc import Mapping

from mps_agent.inject.edits import ContainerEdits, Mount
from mps_agent.k8s.names import DRIVER
from mps_agent.model.client_options import (
    ANNOTATIONS,
    SHARE_FRACTION_VARIABLE,
    SHARE_MIB_VARIABLE,
    ClientOptions,
)
from mps_agent.model.errors import UsageError
from mps_agent.model.limits import MEMORY_VARIABLE, THREADS_VARIABLE, Limits, refuse_tiny_share
from mps_agent.model.paths import DAEMON_LINK_PREFIX, GATE_MOUNT, SHM_MOUNT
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
from mps_agent.sources.kai.sharing import flag, gpu_container, groups_of
from mps_agent.sources.kai.webhook.gate import add_gate
from mps_agent.sources.kai.webhook.patch import Json, PodPatch, from_annotation, is_within, value
from mps_agent.tenancy.conflicts import LIMIT_VARIABLES

_PIPE_VOLUME = {"name": names.VOLUME, "csi": {"driver": DRIVER, "readOnly": True}}
_SHM_VOLUME = {
    "name": names.SHM_VOLUME,
    "csi": {"driver": DRIVER, "volumeAttributes": {names.DIRECTORY_ATTRIBUTE: "shm"}},
}
PLANNING_STAMPS = {
    SHARE_MIB_VARIABLE: names.SHARE_MIB_STAMP,
    SHARE_FRACTION_VARIABLE: names.SHARE_FRACTION_STAMP,
}
POD_SECURITY_CURE = (
    "this namespace's Pod Security level refuses the hostPath that an MPS pod gets. "
    "Ask your administrator to set the mps-agent chart's tenants.delivery to csi."
)


def group_mount(mount: Mount, csi: bool = False) -> Json:
    """Mount a directory of the pod's own group, which the kubelet resolves at each start."""
    rendered: Json = {"name": names.VOLUME, "mountPath": mount.destination}
    if not csi:
        rendered["subPathExpr"] = f"$({names.GROUP_VARIABLE})/{mount.source}"
    elif mount.source == "shm":
        rendered["name"] = names.SHM_VOLUME
    if mount.read_only:
        rendered["readOnly"] = True
    return rendered


def add_csi_volumes(patch: PodPatch, shared_shm: bool) -> None:
    patch.put(patch.spec, "volumes", _PIPE_VOLUME, "volume")
    if shared_shm:
        patch.put(patch.spec, "volumes", _SHM_VOLUME, "volume")


def has_csi_volume(patch: PodPatch) -> bool:
    return _PIPE_VOLUME in patch.spec.get("volumes", [])


def wiring(
    thread_limit: bool, shared_shm: bool, csi: bool, divided: bool = False
) -> tuple[list[Json], list[Json]]:
    """Render a client's edits as a container's variables and mounts, which refer to the stamps."""
    stamps = {names.GROUP_VARIABLE: names.GROUP_STAMP}
    stamps[MEMORY_VARIABLE] = names.PROCESS_MEMORY_STAMP if divided else names.MEMORY_STAMP
    if thread_limit:
        stamps[THREADS_VARIABLE] = names.PROCESS_THREADS_STAMP if divided else names.THREADS_STAMP
    edits = ContainerEdits(stamps, "pipe", "shm" if shared_shm else None)
    variables = [
        from_annotation(name, text) if name in stamps else value(name, text)
        for name, text in edits.env.items()
    ]
    return variables, [group_mount(mount, csi) for mount in edits.mounts]


def restart_gate() -> tuple[list[Json], Json]:
    """Return the variables and the mount that hold a hostPath container without a live daemon.

    An older reservation keeps no such link. The kubelet then makes an empty directory, which holds
    nothing up. And an older webhook stamps no GPU, so the path refers to the stamp only through a
    second variable, which is never empty.
    """
    link = value(
        names.DAEMON_LINK_VARIABLE, f"{DAEMON_LINK_PREFIX}$({names.RESERVED_GPU_VARIABLE})"
    )
    gpu = from_annotation(names.RESERVED_GPU_VARIABLE, names.GPU_STAMP)
    mount = group_mount(Mount(f"$({names.DAEMON_LINK_VARIABLE})", GATE_MOUNT, read_only=True))
    return [link, gpu], mount  # `put` reverses their order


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
    refuse_tiny_limit(request, request.limit_mib)
    return request


def refuse_tiny_limit(request: ShareRequest, mib: int | None) -> None:
    key = request.limit.key
    cure = 'It counts MiB, so 4 GiB is "4096".' if key == names.MEMORY else "Raise it."
    refuse_tiny_share(mib, plain(key), cure)


def inject(patch: PodPatch, settings: WebhookSettings) -> None:
    pod = patch.pod
    request = mps_request(pod.metadata.annotations)
    options = ClientOptions.parse(pod.metadata.annotations, ANNOTATIONS)
    options.refuse_if_forbidden(settings.thread_limit_opt_out or not settings.thread_limit)
    options.per_process(Limits(request.limit_mib))
    warn_of_unknown_keys(patch)
    if pod.spec.node_name:
        raise UsageError("an MPS pod cannot set nodeName: KAI must place it", "Use a nodeSelector.")
    if groups_of(pod.metadata.labels, settings.group_label):
        raise UsageError(
            "an MPS pod cannot choose its GPU", f"Remove the label {settings.group_label}."
        )
    remove_stamps(patch)
    _confine(patch, settings.node_selector)

    container = patch.container(gpu_container(pod).name)
    csi = settings.delivery == "csi"
    shared_shm = _shares_shm(patch, container, settings)
    if not (csi and shared_shm):
        patch.drop(patch.spec, "volumes", names.SHM_VOLUME)
    if csi:
        gate = None
        patch.drop(patch.spec, "initContainers", names.GATE)  # as in a copy of an older pod
        add_csi_volumes(patch, shared_shm)
    else:
        gate = add_gate(patch, container, settings)
    thread_limit = settings.thread_limit and options.thread_limit
    variables, mounts = wiring(thread_limit, shared_shm, csi, divided=options.processes > 1)
    if gate:
        link_variables, link_mount = restart_gate()
        variables += link_variables
        mounts.append(link_mount)
    _note_replaced(patch, container, variables, shared_shm)
    mark_fraction(patch, container)
    for each in [container, gate] if gate else [container]:
        for variable in variables:
            patch.put(each, "env", variable, "variable")
    for name, stamp in PLANNING_STAMPS.items():
        patch.put(container, "env", from_annotation(name, stamp), "variable")
    for name, text in options.priority_variables.items():
        patch.put(container, "env", value(name, text), "variable")
    for each in patch.containers():
        if each is container:
            patch.mount(each, mounts)
        else:  # a hostPath holds every group, so no other use of the volume stays
            patch.mount(each, mounts[:1] if each is gate else [])


def _note_replaced(patch: PodPatch, container: Json, ours: list[Json], shared_shm: bool) -> None:
    """Note what the pod is about to lose. A warning may reach only a controller."""
    limits = {each["name"]: each for each in ours if each["name"] in LIMIT_VARIABLES}
    lost = [v["name"] for v in container.get("env", []) if limits.get(v.get("name"), v) != v]
    lost += [SHM_MOUNT] if shared_shm and _has_own_shm(container) else []
    if lost:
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


def _shares_shm(patch: PodPatch, container: Json, settings: WebhookSettings) -> bool:
    asked = flag(patch.pod.metadata.annotations, names.SHARED_SHM)
    if asked is not None or not settings.shared_shm:
        return bool(asked)
    if _has_own_shm(container):
        patch.warnings.append(
            "the pod keeps its own /dev/shm, so MPS needs driver 580 or later; "
            f'{names.SHARED_SHM}: "true" replaces it'
        )
        return False
    return True


def _has_own_shm(container: Json) -> bool:
    return any(
        is_within(mount.get("mountPath", ""), SHM_MOUNT)
        for mount in container.get("volumeMounts", [])
        if mount.get("name") not in (names.VOLUME, names.SHM_VOLUME)
    )
