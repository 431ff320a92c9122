"""Divides a GPU into units, and reads units as a share.

The kubelet keeps a container's unit ids, variables and mounts for the pod's life, over restarts
and reboots. So an id says all that it was granted under: `gpu0/GPU-5d1c.../3of10` or
`.../3x1024M`. One from before a change of size, or of the GPUs' order, is never misread.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct

from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.gpu import Gpu
from mps_agent.model.limits import Limits, parse_memory
from mps_agent.model.settings import PluginSettings
from mps_agent.model.text import count, listing
from mps_agent.supervisor.desired import Desired

DOMAIN = "mps-agent.io"
MIN_CHUNK_MIB = 128  # a CUDA context alone takes up to 100
_UNIT = re.compile(r"[0-9]{1,6}(?:of([1-9][0-9]?)|x([1-9][0-9]{0,6})M)")
_RESOURCE = re.compile(
    r"[a-z0-9]([-.a-z0-9]{0,240}[a-z0-9])?/(?![-_.])[-\w.]{1,63}(?<![-_.])", re.A
)


class ResourceLayout(Struct, frozen=True):
    """A layout divides GPUs into slices or into chunks, but never both, and names them."""

    slices: int = 10
    chunk_mib: int | None = None
    by_model: bool = False
    resource: str | None = None
    spread: bool = False  # whether a container goes to the emptiest GPU, or to the fullest

    def __post_init__(self) -> None:
        if self.chunk_mib is not None and self.chunk_mib < MIN_CHUNK_MIB:
            raise UsageError(
                f"a chunk of {self.chunk_mib} MiB is too small", f"Use {MIN_CHUNK_MIB}M."
            )
        if self.resource is not None and self.by_model:
            raise UsageError("--resource-name and --by-model both name the resource", "Keep one.")
        if self.resource is not None and not _is_resource_name(self.resource):
            raise UsageError(
                f"{self.resource!r} cannot name a resource",
                "Use a form like example.com/gpu-slice, outside kubernetes.io.",
            )

    def resource_for(self, gpu: Gpu) -> str:
        model = re.sub(r"[^a-z0-9]+", "-", gpu.name.lower())[:56].strip("-")
        stem = model if self.by_model and model else "vgpu"
        return self.resource or f"{DOMAIN}/{stem}{'-memory' if self.chunk_mib else ''}"

    def describe(self, gpu: Gpu) -> str:
        size = self.chunk_mib or gpu.memory_mib // self.slices
        number = gpu.memory_mib // size if self.chunk_mib else self.slices
        return f"{self.resource_for(gpu)}: 1 to {number}, of {size} MiB each"

    def units(self, group: Desired) -> list[str]:
        chunk = self.chunk_mib
        number = group.gpu.memory_mib // chunk if chunk else self.slices
        size = f"x{chunk}M" if chunk else f"of{self.slices}"
        return [f"{home(group)}/{index + 1}{size}" for index in range(number)]


def resource_layout(settings: PluginSettings) -> ResourceLayout:
    chunk_mib = None
    if settings.vgpu is not None and (settings.vgpu_memory or settings.chunk):
        raise UsageError("a GPU is offered in slices or in memory", "Give --vgpu or --vgpu-memory.")
    if settings.vgpu_memory:
        size = settings.chunk or parse_memory("1G")
        if size.of_gpu:
            raise UsageError(f"--chunk is a size, not {size.text}", "For shares, use --vgpu.")
        chunk_mib = size.numerator // size.denominator
    elif settings.chunk:
        raise UsageError("--chunk sizes the units of --vgpu-memory", "Add that.")
    spread = settings.placement == "spread"
    return ResourceLayout(
        settings.vgpu or 10, chunk_mib, settings.by_model, settings.resource_name, spread
    )


def _is_resource_name(name: str) -> bool:
    reserved = "kubernetes.io/" in name or name.startswith("requests.")
    return not reserved and bool(_RESOURCE.fullmatch(name))


def home(group: Desired) -> str:
    return f"{group.name}/{group.gpu.uuid}"


def is_unit(id: str) -> bool:
    """Say whether a device id is one of ours, of this or any earlier layout."""
    return id.count("/") == 2 and bool(_UNIT.fullmatch(id.rpartition("/")[2]))


def by_home(ids: Iterable[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for id in sorted(set(ids), key=lambda id: (len(id), id)):
        found[id.rpartition("/")[0]].append(id)
    return dict(sorted(found.items()))


def share_of(ids: Collection[str], group: Desired) -> Limits | None:
    """Return what the units give of this group, or None unless all are its own and of one size."""
    parts = [id.rpartition("/") for id in set(ids)]
    if {at for at, _, _ in parts} != {home(group)}:
        return None
    units = [_UNIT.fullmatch(unit) for _, _, unit in parts]
    sizes = {unit and unit.groups() for unit in units}
    if len(sizes) != 1 or (size := sizes.pop()) is None:
        return None
    slices, chunk = size
    total = group.gpu.memory_mib
    part, whole = (len(units), int(slices)) if slices else (len(units) * int(chunk), total)
    # A headroom may have been set since the chunks were given out.
    fits = part <= (whole if slices else group.gpu.whole_mib)
    return group.share_of(min(part, whole), whole) if fits else None


def whole_gpus(ids: Collection[str], groups: Iterable[Desired]) -> list[Desired]:
    """Return the GPUs, if the units are all those of two or more cards of one model."""
    homes = by_home(ids)
    found = [group for group in groups if _is_whole(homes.get(home(group), ()), group)]
    models = {group.gpu.name for group in found}
    return found if len(found) == len(homes) > 1 and len(models) == 1 else []


def _is_whole(ids: Sequence[str], group: Desired) -> bool:
    if group.gpu.instance or not (ids and share_of(ids, group)):  # CUDA takes one MIG instance
        return False
    unit = _UNIT.fullmatch(ids[0].rpartition("/")[2])
    assert unit
    return len(ids) >= (int(unit[1]) if unit[1] else group.gpu.memory_mib // int(unit[2]))


def preferred_whole_gpus(
    available: Collection[str], required: Sequence[str], size: int, groups: Sequence[Desired]
) -> list[str]:
    """Choose free GPUs that together have exactly this many units, unless one GPU has room."""
    free = by_home([*available, *required])
    if any(len(ids) >= size for ids in free.values()):
        return []
    by_model: dict[str, list[str]] = defaultdict(list)
    for group in sorted(groups, key=lambda group: home(group) not in by_home(required)):
        if _is_whole(ids := free.get(home(group), []), group):
            by_model[group.gpu.name] += ids
    choices = (ids[:size] for ids in by_model.values() if len(ids) >= size)
    return next((ids for ids in choices if {*required} <= {*ids} and whole_gpus(ids, groups)), [])


def grant(ids: Collection[str], groups: Iterable[Desired]) -> tuple[Desired, Limits]:
    for group in groups:
        if granted := share_of(ids, group):
            return group, granted
    homes = by_home(ids)
    if len(homes) > 1:
        parts = listing(f"{len(own)} on {at.partition('/')[0]}" for at, own in homes.items())
        raise AgentError(
            f"the container is stranded: its {len(ids)} units span {count(len(homes), 'GPU')} "
            f"({parts}), and MPS serves a process from one",
            "Ask for a part of one GPU, or for all units of several, in one resource. An init "
            "container must ask for the same. If the pod does, no GPU had room: delete it, which "
            "frees these units.",
        )
    raise AgentError(
        f"the container's units are on {listing(homes) or 'no GPU'}, which this node no longer "
        "offers",
        "Delete the pod.",
    )


def preferred(
    available: Collection[str],
    required: Sequence[str],
    size: int,
    spread: bool = False,
    later: Sequence[int] = (),
) -> list[str]:
    """Choose the GPU with the least room that is enough, or with `spread` the one with the most.

    The kubelet hands an init container's units on to the pod's next containers. So its GPU should
    have room for them too, and `later` has their sizes.
    """
    free = by_home(set(available) - set(required))
    needed = max(0, size - len(required))
    tied_to = by_home(required)
    gaps = sorted(free.items(), key=lambda gap: (gap[0] not in tied_to, len(gap[1])))
    fitting = [ids for at, ids in gaps if len(ids) >= needed and (at in tied_to or not tied_to)]
    for room in (max(later, default=0), sum(later)):
        fitting = [ids for ids in fitting if len(ids) >= room] or fitting
    # A request that fits nowhere will be held, so let it take the smallest gaps.
    leftovers = [id for _, ids in gaps for id in ids]
    candidates = (max if spread else min)(fitting, key=len, default=leftovers)
    return [*required, *candidates[:needed]]
