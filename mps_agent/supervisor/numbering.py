"""This module keeps each GPU's number when NVML's indexes shift. No I/O happens here.

The number is what the name gpuN, `--gpu N` and `[gpu.N]` refer to.
"""

import itertools
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from mps_agent.model.gpu import Binding, Gpu


def recorded_numbers(bindings: Mapping[str, Binding]) -> dict[str, int]:
    """Return the number of each GPU that has a group, by UUID."""
    return {each.uuid: each.index for each in bindings.values() if each.index is not None}


def is_in_its_place(gpu: Gpu, bindings: Mapping[str, Binding]) -> bool:
    """Say whether a GPU's index is its number: by its record, or as a new GPU in a free place."""
    recorded = recorded_numbers(bindings)
    if gpu.uuid in recorded:
        return recorded[gpu.uuid] == gpu.index
    return f"gpu{gpu.index}" not in bindings


def renumber(gpus: Sequence[Gpu], bindings: Mapping[str, Binding], total: int) -> list[Gpu]:
    """Give each GPU the number that it had. A new one gets NVML's index, or else a free number."""
    recorded = recorded_numbers(bindings)
    numbered: dict[int, Gpu] = {}
    for gpu in sorted(gpus, key=lambda gpu: gpu.uuid not in recorded):
        # Numbers below `total` may belong to GPUs that have not answered yet.
        for number in itertools.chain([recorded.get(gpu.uuid, gpu.index)], itertools.count(total)):
            directory = bindings.get(f"gpu{number}")
            its_own = (
                number == recorded.get(gpu.uuid) or not directory or directory.uuid == gpu.uuid
            )
            if its_own and number not in numbered:
                numbered[number] = replace(gpu, index=number)
                break
    return [numbered[number] for number in sorted(numbered)]
