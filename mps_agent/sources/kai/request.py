"""Reads a pod's sharing annotations as KAI does, in each form up to KAI 0.19.

The chart's `_kai.tpl` names the same annotations for the API server.
"""

import re
from collections.abc import Mapping
from fractions import Fraction

from msgspec import Struct

from mps_agent.k8s.pod import parse_quantity
from mps_agent.model.errors import UsageError
from mps_agent.model.limits import CONTEXT_MIB, MIB, PLAIN_THREADS, Limits, ThreadRule
from mps_agent.model.text import listing, plain
from mps_agent.sources.kai import names

_FLOAT = re.compile(r"\+?([0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})([eE][-+]?[0-9]{1,2})?")
_INTEGER = re.compile(r"\+?0*[1-9][0-9]{0,11}")
_CONTAINER_KEY = re.compile(r"([^/]+/container\.)([^.]+)(\..+)")
_PLAIN_KEYS = (names.FRACTION, names.MEMORY, names.FRACTION_LIMIT, names.MEMORY_LIMIT)
_CONTAINER_KEYS = (names.CONTAINER_REQUEST, names.CONTAINER_LIMIT, names.CONTAINER_FRACTION_LIMIT)
_NVIDIA_PREFIX = "nvidia.com/container."
_KAI_PREFIX = "kai.scheduler/container."
_PREFIXES = (_NVIDIA_PREFIX, _KAI_PREFIX, "gpu-fraction.", "gpu-memory.")
_NOT_A_SHARE = (".gpu-compute.mode", names.BOUND_DEVICES_SUFFIX)
SHARE_CURE = (
    f"Add the annotation {names.FRACTION}, {names.MEMORY} or "
    f"{names.CONTAINER_REQUEST.format('NAME')}."
)


class Size(Struct, frozen=True):
    """A fraction of a GPU or a number of MiB, with the annotation that gave it."""

    key: str
    amount: Fraction
    of_gpu: bool

    def part(self, total_mib: int) -> Fraction:
        return self.amount if self.of_gpu else self.amount / total_mib


class ShareRequest(Struct, frozen=True):
    """A pod is guaranteed its request of each GPU, and may burst up to its limit."""

    request: Size
    limit: Size
    devices: int

    @property
    def limit_mib(self) -> int | None:
        """The limit, if it is known before the GPU is."""
        return None if self.limit.of_gpu else int(self.limit.amount)

    def request_mib(self, total_mib: int) -> int:
        return int(self.request.part(total_mib) * total_mib)

    def limit_mib_on(self, total_mib: int) -> int:
        """Return the memory that the pod asks to be limited to, whether or not it can have that."""
        return int(max(self.request.part(total_mib), self.limit.part(total_mib)) * total_mib)

    def on(self, total_mib: int, rule: ThreadRule = PLAIN_THREADS, processes: int = 1) -> Limits:
        """Return the share: the memory of the limit, and the threads of the request.

        KAI would answer a refusal with the same GPU, for ever. So a size that this GPU cannot give
        becomes the nearest that it can.
        """
        part = self.request.part(total_mib)
        memory = min(max(self.limit_mib_on(total_mib), processes * CONTEXT_MIB), total_mib)
        return Limits(memory, rule.percentage(part.numerator, part.denominator))


def quoted(value: str) -> str:
    return f'"{plain(value, 70)}"'


def sharing_keys(annotations: Mapping[str, str]) -> list[str]:
    """List the annotations by which a pod asks for a share, also those that we do not know."""
    return [
        key
        for key, text in annotations.items()
        if (text and key in (names.FRACTION, names.MEMORY))
        or (key.startswith(_PREFIXES) and not key.endswith(_NOT_A_SHARE))
    ]


def unknown_keys(annotations: Mapping[str, str]) -> list[str]:
    keys = sharing_keys(annotations)
    return [key for key in keys if key not in _PLAIN_KEYS and not _container_of(key)]


def _container_of(key: str) -> str | None:
    match = _CONTAINER_KEY.fullmatch(key)
    return match[2] if match and f"{match[1]}{{}}{match[3]}" in _CONTAINER_KEYS else None


def container_name(annotations: Mapping[str, str]) -> str | None:
    """Return the container that the annotations name, or None if they leave it to the default."""
    named = {_container_of(key) for key in annotations} | {annotations.get(names.CONTAINER)}
    found = sorted(name for name in named if name is not None)
    if len(found) > 1:
        raise UsageError(
            f"the sharing annotations name the containers {listing(map(quoted, found))}, and KAI "
            "gives the GPU to one",
            "Name the same in all of them.",
        )
    return found[0] if found else None


def without_restatements(annotations: Mapping[str, str]) -> dict[str, str]:
    """Leave out the container's keys that KAI may have derived from the short annotations."""
    derived: tuple[str, ...] = ()
    if annotations.get(names.FRACTION) or annotations.get(names.MEMORY):
        derived += (_NVIDIA_PREFIX,)
    if names.FRACTION_LIMIT in annotations:
        derived += (_KAI_PREFIX,)
    return {key: text for key, text in annotations.items() if not key.startswith(derived)}


def parse_request(annotations: Mapping[str, str]) -> ShareRequest | None:
    """Read what a pod asks for, or return None if it does not share a GPU."""
    keys = sharing_keys(annotations)
    if not keys:
        return None
    name = container_name(annotations)
    fraction = _fraction(annotations, names.FRACTION) if names.FRACTION in keys else None
    memory = _whole_mib(annotations) if names.MEMORY in keys else None
    if fraction and memory:
        raise UsageError(f"the pod has both {names.FRACTION} and {names.MEMORY}", "Keep one.")
    # KAI's admission copies gpu-memory and the two short limits to the container's own keys.
    own_request = _quantity(annotations, names.CONTAINER_REQUEST.format(name))
    own_limit = _quantity(annotations, names.CONTAINER_LIMIT.format(name))
    short_limit = _quantity(annotations, names.MEMORY_LIMIT)
    fraction_limit = _same(
        _fraction(annotations, names.FRACTION_LIMIT),
        _fraction(annotations, names.CONTAINER_FRACTION_LIMIT.format(name)),
    )
    _check_limit(fraction_limit, fraction, names.FRACTION)
    _check_limit(short_limit, memory, names.MEMORY)
    if own_limit and (plain_request := fraction or memory) and not (fraction_limit or short_limit):
        raise UsageError(
            f"KAI does not take {plain(own_limit.key)} beside {plain_request.key}",
            f"Replace the latter with {plain(names.CONTAINER_REQUEST.format(name))}.",
        )
    request = _same(memory, own_request) or fraction or own_limit
    if request is None:
        raise UsageError(
            f"mps-agent does not know the sharing annotation {quoted(keys[0])}, so it cannot "
            "limit the pod",
            SHARE_CURE,
        )
    limit = _same(short_limit, own_limit) or fraction_limit or request
    if limit.of_gpu == request.of_gpu:
        _check_limit(limit, request, request.key)
    devices = _whole_number(annotations, names.DEVICES, "GPUs")
    return ShareRequest(request, limit, devices)


def _same(one: Size | None, other: Size | None) -> Size | None:
    """Return the size that two annotations give, of which either may be absent."""
    if one and other and one.amount != other.amount:
        raise UsageError(f"{plain(one.key)} and {plain(other.key)} differ", "Keep one.")
    return one or other


def _check_limit(limit: Size | None, request: Size | None, request_key: str) -> None:
    if limit and not request:
        raise UsageError(f"{plain(limit.key)} is a limit for {request_key}", "Add that annotation.")
    if limit and request and limit.amount < request.amount:
        raise UsageError(f"{plain(limit.key)} is below {plain(request_key)}", "Raise the limit.")


def _fraction(annotations: Mapping[str, str], key: str) -> Size | None:
    text = annotations.get(key)
    if text is None:
        return None
    if not (_FLOAT.fullmatch(text) and 0 < Fraction(text) < 1):
        raise UsageError(
            f"{plain(key)} is {quoted(text)}", 'Give a number between 0 and 1, such as "0.5".'
        )
    return Size(key, Fraction(text), of_gpu=True)


def _quantity(annotations: Mapping[str, str], key: str) -> Size | None:
    text = annotations.get(key)
    if text is None:
        return None
    size = parse_quantity(text)
    if size is None or not MIB <= size < 1 << 63:
        raise UsageError(
            f"{plain(key)} is {quoted(text)}",
            'Give a Kubernetes quantity from 1Mi up, such as "4Gi": a number without a unit '
            "counts bytes.",
        )
    return Size(key, size / MIB, of_gpu=False)


def _whole_mib(annotations: Mapping[str, str]) -> Size:
    mib = _whole_number(annotations, names.MEMORY, 'MiB, such as "4000"')
    return Size(names.MEMORY, Fraction(mib), of_gpu=False)


def _whole_number(annotations: Mapping[str, str], key: str, unit: str) -> int:
    text = annotations.get(key, "1")
    if not (len(text) < 30 and _INTEGER.fullmatch(text)):
        raise UsageError(f"{key} is {quoted(text)}", f"Give a whole number of {unit}.")
    return int(text)
