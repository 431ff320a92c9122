"""Wires a new MPS pod to a group that is not chosen yet. Pure.

A pod's spec cannot change later, but its annotations can. So variables and mounts refer to the
stamps that `stamp.py` adds once KAI has picked the GPU. Without them no container starts.
"""

from mps_agent.errors import UsageError
from mps_agent.groups.paths import PIPE_MOUNTS
from mps_agent.kube import names
from mps_agent.kube.sharing import Ask, flag, gpu_container, groups_of, parse_ask
from mps_agent.limits import MEMORY_VARIABLE, PIPE_VARIABLE, THREADS_VARIABLE
from mps_agent.webhook.draft import Draft, Json, from_annotation, group_mount, is_within, value
from mps_agent.webhook.policy import Policy

VARIABLES = [
    value(PIPE_VARIABLE, PIPE_MOUNTS[0]),
    from_annotation(names.GROUP_VARIABLE, names.GROUP_STAMP),
    from_annotation(MEMORY_VARIABLE, names.MEMORY_STAMP),
]
THREADS = from_annotation(THREADS_VARIABLE, names.THREADS_STAMP)
PIPE = [group_mount(path, "pipe", read_only=True) for path in PIPE_MOUNTS]
SHM = group_mount(names.SHM, "shm", read_only=False)
_GATE_RESOURCES = {"cpu": "200m", "memory": "64Mi"}  # as request and limit: Guaranteed stays so


def wants_mps(draft: Draft, required: bool) -> bool:
    annotations = draft.pod.metadata.annotations
    asked = flag(annotations, names.MPS)
    if asked or not required or annotations.keys().isdisjoint([names.FRACTION, names.MEMORY]):
        return bool(asked)
    if asked is False:
        draft.warnings.append('this namespace requires MPS for sharing pods, so mps is now "true"')
    draft.annotate(names.MPS, "true")
    return True


def mps_ask(draft: Draft) -> Ask:
    ask = parse_ask(draft.pod.metadata.annotations)
    if ask is None:
        raise UsageError(
            f'mps: "true" needs a share. Add the annotation {names.FRACTION} or {names.MEMORY}.'
        )
    if ask.devices > 1:
        raise UsageError(
            f"MPS cannot serve one process on {ask.devices} GPUs. Remove {names.DEVICES}, or "
            "run without mps, in a namespace that does not require it."
        )
    return ask


def inject(draft: Draft, policy: Policy) -> None:
    pod = draft.pod
    mps_ask(draft)
    if pod.spec.node_name:
        raise UsageError("an MPS pod cannot set nodeName: KAI must place it. Use a nodeSelector.")
    if groups_of(pod.metadata.labels, policy.group_label):
        raise UsageError(
            f"an MPS pod cannot choose its GPU. Remove the label {policy.group_label}."
        )
    for stamp in names.STAMPS:
        if stamp in pod.metadata.annotations:
            draft.warnings.append(f"mps-agent removed {stamp}, which it sets itself")
            draft.annotate(stamp, None)
    _confine(draft, policy.node_selector)

    container = draft.container(gpu_container(pod).name)
    gate = _place_gate(draft, container)
    draft.add_image_and_volume(gate, "wait", policy)
    for each in (container, gate):
        for variable in [*VARIABLES, *[THREADS] * policy.thread_limit]:
            draft.put(each, "env", variable, "variable")
    shm = [SHM] * _shares_shm(draft, container, policy)
    for each in draft.containers():  # the volume holds every group, so no other use of it stays
        draft.mount(each, PIPE + shm if each is container else PIPE[:1] if each is gate else [])


def _confine(draft: Draft, selector: dict[str, str]) -> None:
    for key, wanted in selector.items():
        if draft.spec.setdefault("nodeSelector", {}).setdefault(key, wanted) != wanted:
            raise UsageError(
                f"MPS runs only on nodes with {key}={wanted}. Remove {key} from the nodeSelector."
            )


def _shares_shm(draft: Draft, container: Json, policy: Policy) -> bool:
    asked = flag(draft.pod.metadata.annotations, names.SHARED_SHM)
    if asked is not None or not policy.shared_shm:
        return bool(asked)
    own = [m for m in container.get("volumeMounts", []) if m.get("name") != names.VOLUME]
    if any(is_within(mount.get("mountPath", ""), names.SHM) for mount in own):
        draft.warnings.append(
            "the pod keeps its own /dev/shm, so MPS needs driver 580 or later; "
            f'{names.SHARED_SHM}: "true" replaces it'
        )
        return False
    return True


def _place_gate(draft: Draft, container: Json) -> Json:
    """As late as possible, but before the container that gets the GPU."""
    if any(each.get("name") == names.GATE for each in draft.spec["containers"]):
        raise UsageError(f"the container name {names.GATE} is taken by mps-agent. Choose another.")
    inits = draft.spec.setdefault("initContainers", [])
    position = inits.index(container) if container in inits else len(inits)
    gate: Json | None = next((c for c in inits[:position] if c.get("name") == names.GATE), None)
    if gate is None:
        if container in inits and _has_kais_config_map(container):
            raise UsageError(
                "KAI has already named a ConfigMap after the GPU init container's position, so "
                "the gate cannot go before it. Create the pod without KAI's injected variables, "
                "and let the name of mps-agent's webhook configuration sort before KAI's."
            )
        inits[:] = [each for each in inits if each.get("name") != names.GATE]
        gate = {
            "name": names.GATE,
            "resources": {"requests": dict(_GATE_RESOURCES), "limits": dict(_GATE_RESOURCES)},
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }
        inits.insert(position, gate)
    gate.pop("restartPolicy", None)  # a sidecar would hold nothing up
    gate.setdefault("securityContext", {}).update(
        runAsUser=65532,
        runAsNonRoot=True,
        allowPrivilegeEscalation=False,
        readOnlyRootFilesystem=True,
        capabilities={"drop": ["ALL"]},
        seccompProfile={"type": "RuntimeDefault"},
    )
    return gate


def _has_kais_config_map(container: Json) -> bool:
    return any(
        variable.get("name") in ("NVIDIA_VISIBLE_DEVICES", "GPU_PORTION")
        and "configMapKeyRef" in variable.get("valueFrom", {})
        for variable in container.get("env", [])
    )
