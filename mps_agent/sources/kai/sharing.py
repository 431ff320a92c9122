"""This module reads the annotations of sharing pods and reservations as numbers."""

import re
from collections.abc import Mapping
from fractions import Fraction

from msgspec import Struct

from mps_agent.k8s import names
from mps_agent.k8s.pod import Container, Pod
from mps_agent.model.errors import UsageError
from mps_agent.model.limits import Limits, lowest, share
from mps_agent.model.paths import PIPE_MOUNTS
from mps_agent.model.text import listing, plain

_FLOAT = re.compile(r"\+?([0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})([eE][-+]?[0-9]{1,2})?")
_INTEGER = re.compile(r"\+?0*[1-9][0-9]{0,11}")


class ShareRequest(Struct, frozen=True):
    """A pod asks for either a fraction of each GPU, or MiB of it."""

    fraction: Fraction | None
    memory_mib: int | None
    devices: int

    def on(self, total_mib: int) -> Limits:
        part = self.fraction or Fraction(self.memory_mib or 0, total_mib)
        limits = share(part.numerator, part.denominator, total_mib)
        if part > 1:
            raise UsageError(
                f"the pod asks for {self.memory_mib} MiB, but the GPU has {total_mib}. "
                f"Lower {names.MEMORY}, or choose nodes with larger GPUs."
            )
        if not limits.memory_mib:  # 0M would erase the limit
            raise UsageError(f"{names.FRACTION} gives less than 1 MiB of this GPU. Raise it.")
        return limits


def quoted(value: str) -> str:
    return f'"{plain(value, 70)}"'


def flag(annotations: Mapping[str, str], key: str) -> bool | None:
    """Read a switch. A misspelt yes is refused, because it would otherwise be a silent no."""
    value = annotations.get(key)
    if value is None:
        return None
    if value == "true" or value.lower() == "false":
        return value == "true"
    raise UsageError(f'the annotation {key} is {quoted(value)}. Write exactly "true" or "false".')


def parse_request(annotations: Mapping[str, str]) -> ShareRequest | None:
    """Read what a pod asks for, or return None if it does not share a GPU."""
    fraction = annotations.get(names.FRACTION)
    memory = annotations.get(names.MEMORY)
    if fraction is None and memory is None:
        return None
    if fraction is not None and memory is not None:
        raise UsageError(f"the pod has both {names.FRACTION} and {names.MEMORY}. Keep one.")
    if fraction is not None and not (_FLOAT.fullmatch(fraction) and 0 < Fraction(fraction) < 1):
        raise UsageError(
            f'{names.FRACTION} is {quoted(fraction)}. Give a number between 0 and 1, such as "0.5".'
        )
    devices = annotations.get(names.DEVICES, "1")
    for key, value, example in (
        (names.MEMORY, memory, 'MiB, such as "4000"'),
        (names.DEVICES, devices, "GPUs"),
    ):
        if value is not None and not (len(value) < 30 and _INTEGER.fullmatch(value)):
            raise UsageError(f"{key} is {quoted(value)}. Give a whole number of {example}.")
    return ShareRequest(
        Fraction(fraction) if fraction else None, int(memory) if memory else None, int(devices)
    )


def gpu_container(pod: Pod) -> Container:
    """Find the container that KAI gives the GPU to."""
    name = pod.metadata.annotations.get(names.CONTAINER)
    candidates = [*pod.spec.containers, *pod.spec.init_containers]
    candidates = [each for each in candidates if each.name != names.GATE]
    for container in candidates if pod.spec.containers else ():
        if name in (None, container.name):
            return container
    raise UsageError(
        f"{names.CONTAINER} is {quoted(name or '')}, but the pod has no such container. "
        f"Name one of: {listing(each.name for each in candidates)}."
    )


def asked_for_mps(pod: Pod) -> bool:
    return pod.metadata.annotations.get(names.MPS) == "true"


def entitlement(pod: Pod, group: str, total_mib: int) -> tuple[bool, Limits]:
    """Say whether a pod is an MPS tenant of a group, and what its share is.

    The share is never more than the request gives, whatever the stamps say. A pod whose request
    gives none, or whose stamps name another group, cannot be a client, and so moves no ceiling.
    """
    annotations = pod.metadata.annotations
    try:
        request = parse_request(annotations)
        granted = request.on(total_mib) if request else None
    except UsageError:
        granted = None
    if granted and asked_for_mps(pod) and annotations.get(names.GROUP_STAMP, group) == group:
        return True, _within_stamps(pod, granted)
    return False, granted or Limits()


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
    stamp = f"metadata.annotations['{names.THREADS_STAMP}']"
    variables = (v for each in (*pod.spec.containers, *pod.spec.init_containers) for v in each.env)
    return any(variable.value_from.field_ref.field_path == stamp for variable in variables)


def is_wired(pod: Pod) -> bool:
    """Say whether the webhook has given the pod a group's pipe directory."""
    mounts = (
        m for each in (*pod.spec.containers, *pod.spec.init_containers) for m in each.volume_mounts
    )
    return any((m.name, m.mount_path) == (names.VOLUME, PIPE_MOUNTS[0]) for m in mounts)


def is_ours(reservation: Pod) -> bool:
    mounts = (m.name for c in reservation.spec.containers for m in c.volume_mounts)
    annotations = reservation.metadata.annotations
    return names.STATE in annotations or names.GPU_MEMORY in annotations or names.VOLUME in mounts


def gpu_memory(reservation: Pod) -> int | None:
    return whole_mib(reservation.metadata.annotations, names.GPU_MEMORY)


def whole_mib(texts: Mapping[str, str], key: str) -> int | None:
    return int(texts[key]) if re.fullmatch(r"[1-9][0-9]{0,8}", texts.get(key, "")) else None
