"""Says what a sharing pod is entitled to, and what a reservation says of itself."""

import contextlib
import difflib
import re
from collections.abc import Iterator, Mapping

from msgspec import Struct

from mps_agent.k8s.names import DRIVER
from mps_agent.k8s.pod import Container, Pod
from mps_agent.model import parsing
from mps_agent.model.client_options import ANNOTATIONS, ClientOptions
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.gpu import least_threads
from mps_agent.model.limits import PLAIN_THREADS, Limits, ThreadRule, highest, lowest
from mps_agent.model.paths import PIPE_MOUNTS
from mps_agent.model.text import listing, plain
from mps_agent.sources.kai import names
from mps_agent.sources.kai.request import (
    container_name,
    parse_request,
    quoted,
    without_restatements,
)


class Entitlement(Struct, frozen=True):
    """A pod's share of a group, and the MiB of it that KAI has booked."""

    mps: bool = False
    share: Limits = Limits()
    request_mib: int | None = None


def groups_of(labels: Mapping[str, str], key: str) -> list[str]:
    """List the groups in labels. KAI writes `KEY: group`, or `KEY/group: group` for several."""
    return sorted({v for k, v in labels.items() if v and (k == key or k.startswith(f"{key}/"))})


def flag(annotations: Mapping[str, str], key: str) -> bool | None:
    """Read a switch. A misspelt yes is refused, because it would otherwise be a silent no."""
    value = annotations.get(key)
    if value is None:
        return None
    if value == "true" or value.lower() == "false":
        return value == "true"
    raise UsageError(f"the annotation {key} is {quoted(value)}", 'Write exactly "true" or "false".')


def gpu_container(pod: Pod) -> Container:
    """Find the container that KAI gives the GPU to."""
    name = container_name(pod.metadata.annotations)
    for container in pod.all_containers:
        if pod.spec.containers and name in (None, container.name):
            return container
    raise UsageError(
        f"the annotations give the GPU to {quoted(name or '')}, but the pod has no such container",
        f"Name one of: {listing(each.name for each in pod.all_containers)}.",
    )


def asked_for_mps(pod: Pod) -> bool:
    return pod.metadata.annotations.get(names.MPS) == "true"


def as_asked(pod: Pod) -> Mapping[str, str]:
    """Return the pod's annotations, without a size in which KAI has restated its fraction.

    That size is a part of the whole GPU, and so would defeat a headroom.
    """
    variables = (variable.name for each in pod.all_containers for variable in each.env)
    annotations = pod.metadata.annotations
    return (
        without_restatements(annotations) if names.FRACTION_VARIABLE in variables else annotations
    )


def entitlement(
    pod: Pod, group: str, total_mib: int, rule: ThreadRule = PLAIN_THREADS
) -> Entitlement:
    """Say whether a pod is an MPS tenant of a group, and what its share is.

    The share is never more than the request gives, whatever the stamps say. A pod whose request
    gives none, or whose stamps name another group, cannot be a client, and so moves no ceiling.
    """
    annotations = as_asked(pod)
    readings = [annotations]
    # The policy lets KAI restate a request after the stamp, which must not cost the pod its share.
    # A fraction in MiB is rounded down once more, and a ceiling by that would never open the gate.
    if names.MEMORY_STAMP in annotations:
        earlier = without_restatements(annotations)
        readings += [earlier] if earlier != annotations else []
    shares = []
    requests = []
    processes = wired_options(pod).processes
    for reading in readings:
        with contextlib.suppress(UsageError):
            if request := parse_request(reading):
                shares.append(request.on(total_mib, rule, processes))
                requests.append(request.request_mib(total_mib))
    if not shares:
        return Entitlement()
    mps = asked_for_mps(pod) and annotations.get(names.GROUP_STAMP, group) == group
    share = _within_stamps(pod, highest(shares)) if mps else shares[0]
    return Entitlement(mps, share, min(requests[0], share.memory_mib or 0))


def stamped_share(pod: Pod) -> Limits | None:
    """Return the share that the webhook has stamped on a pod, if it has."""
    annotations = pod.metadata.annotations
    with contextlib.suppress(KeyError, UsageError):
        threads = annotations.get(names.THREADS_STAMP)
        return Limits.from_variables(annotations[names.MEMORY_STAMP], threads)
    return None


def _within_stamps(pod: Pod, granted: Limits) -> Limits:
    annotations = pod.metadata.annotations
    memory = annotations.get(names.MEMORY_STAMP)
    threads = annotations.get(names.THREADS_STAMP)
    if memory and threads is None and not _has_thread_limit(pod):
        granted = Limits(granted.memory_mib)
    try:
        return lowest([granted, Limits.from_variables(memory, threads)])
    except UsageError:
        return granted


def _has_thread_limit(pod: Pod) -> bool:
    """Say whether the webhook limited the pod's threads. Unlike a stamp, its spec cannot change."""
    return _refers_to(pod, names.THREADS_STAMP) or _refers_to(pod, names.PROCESS_THREADS_STAMP)


def _refers_to(pod: Pod, stamp: str) -> bool:
    path = f"metadata.annotations['{stamp}']"
    variables = (v for each in pod.all_containers for v in each.env)
    return any(variable.value_from.field_ref.field_path == path for variable in variables)


def wired_options(pod: Pod) -> ClientOptions:
    """Return the options that are in force. An older webhook has ignored the annotations."""
    with contextlib.suppress(UsageError):
        if _refers_to(pod, names.SHARE_MIB_STAMP):
            return ClientOptions.parse(pod.metadata.annotations, ANNOTATIONS)
    return ClientOptions()


def misspelt_annotations(pod: Pod) -> Iterator[AgentError]:
    """Yield each annotation under our prefix that means nothing, with the likeliest one."""
    options = [*ANNOTATIONS.values(), names.SHARED_SHM]
    known = {*options, *names.STAMPS, names.REPLACED}
    for key in pod.metadata.annotations:
        if key.startswith(f"{DRIVER}/") and key not in known:
            (likeliest,) = difflib.get_close_matches(key[:100], options, 1, 0)
            yield AgentError(
                f"the annotation {plain(key, 70)} means nothing, and is ignored",
                f"The closest option is {likeliest}.",
            )


def is_wired(pod: Pod) -> bool:
    """Say whether the webhook has given the pod a group's pipe directory."""
    mounts = (m for each in pod.all_containers for m in each.volume_mounts)
    return any((m.name, m.mount_path) == (names.VOLUME, PIPE_MOUNTS[0]) for m in mounts)


def is_ours(reservation: Pod) -> bool:
    mounts = (m.name for c in reservation.spec.containers for m in c.volume_mounts)
    annotations = reservation.metadata.annotations
    return names.STATE in annotations or names.GPU_MEMORY in annotations or names.VOLUME in mounts


def lost_reservation(pod: Pod, reservation: Pod | None) -> str | None:
    """Say why an MPS pod can never run again, given the present reservation of its group.

    A reservation that is being deleted still serves its clients, and so is not lost yet.
    """
    if reservation is None:
        return "is gone"
    if reservation.finished:
        return f"has ended ({ending(reservation)})"
    if not is_ours(reservation):
        return "was made again without MPS"
    uuid = reservation.metadata.annotations.get(names.GPU_UUID)
    return "was made again on another GPU" if uuid and on_another_gpu(pod, uuid) else None


def has_crashed(reservation: Pod) -> bool:
    """Say whether its container has ended. A new one reports before the kubelet says `running`."""
    containers = reservation.status.container_statuses
    has_run = reservation.status.phase == "Running"
    return has_run and any("running" not in each.state for each in containers)


def ending(reservation: Pod) -> str:
    return plain(reservation.status.reason or reservation.status.phase, 70)


def gpu_memory(reservation: Pod) -> int | None:
    return whole_number(reservation.metadata.annotations, names.GPU_MEMORY)


def thread_factor(reservation: Pod) -> float | None:
    """Return the largest factor that a reservation grants. An older one grants any stamp."""
    with contextlib.suppress(KeyError, UsageError):
        return parsing.factor(reservation.metadata.annotations[names.THREAD_FACTOR])
    return None


def thread_rule(reservation: Pod, factor: float) -> ThreadRule:
    """Return the rule for a reservation's tenants. An older one does not say its GPU's SMs."""
    return ThreadRule(
        factor, least_threads(whole_number(reservation.metadata.annotations, names.SMS))
    )


def whole_number(texts: Mapping[str, str], key: str) -> int | None:
    return int(texts[key]) if re.fullmatch(r"[1-9][0-9]{0,8}", texts.get(key, "")) else None


def on_another_gpu(pod: Pod, uuid: str) -> AgentError | None:
    """Say whether a pod was given another GPU than its group has now."""
    given = pod.metadata.annotations.get(names.GPU_STAMP, uuid)
    if given == uuid:
        return None
    return AgentError(
        f"the pod was given {plain(given, 70)}, but KAI has since made its group again on {uuid}",
        "Delete the pod.",
    )
