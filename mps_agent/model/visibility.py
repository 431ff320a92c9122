"""Reads a caller's CUDA variables as CUDA does: its GPUs, and its share of one."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from mps_agent.model.errors import UsageError
from mps_agent.model.limits import MEMORY_VARIABLE, THREADS_VARIABLE, Limits, lowest

VISIBLE_VARIABLE = "CUDA_VISIBLE_DEVICES"


class VisibleGpu(Struct, frozen=True):
    """A GPU or MIG instance that a process may open."""

    number: int | None  # of its card, in the order of the PCI bus, among those that it may open
    uuid: str
    model: str | None = None
    card_uuid: str | None = None  # only for a MIG instance

    def is_called(self, word: str) -> bool:
        """Say whether a word is its number or the start of its UUID, or of its card's."""
        if word.isascii() and word.isdigit():
            return word.lstrip("0") == str(self.number).lstrip("0")
        names = (name.lower() for name in (self.uuid, self.card_uuid) if name)
        return len(word) > len("GPU-") and any(name.startswith(word.lower()) for name in names)


def ordinals(devices: Sequence[VisibleGpu], env: Mapping[str, str]) -> dict[VisibleGpu, int | None]:
    """Return the devices that CUDA shows to a process, each with the number that it has there.

    `devices` may be only some of the machine's, so an entry that names none of them still counts.
    """
    if (text := env.get(VISIBLE_VARIABLE)) is None:
        return {device: device.number for device in devices}
    found: dict[VisibleGpu, int | None] = {}
    for ordinal, word in enumerate(each.strip() for each in text.split(",")):
        named = [device for device in devices if device.is_called(word)]
        is_ambiguous = len({device.card_uuid or device.uuid for device in named}) > 1
        if is_ambiguous or not (word.isdigit() or word.upper().startswith(("GPU-", "MIG-"))):
            break  # CUDA ignores the rest, which is why -1 hides every GPU
        if word.isdigit() and named:
            _refuse_an_unknown_order(devices, env)
        found = dict.fromkeys(named, ordinal) | found
    return found


def _refuse_an_unknown_order(devices: Sequence[VisibleGpu], env: Mapping[str, str]) -> None:
    models = {device.model for device in devices if not device.card_uuid}
    # Slurm's numbers are those of the bus.
    if len(models) > 1 and env.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID" and not has_slurm_gpu(env):
        raise UsageError(
            f"{VISIBLE_VARIABLE} has a number, and among different models CUDA's numbers are not "
            "those of `nvidia-smi`",
            "Give a UUID there, or set CUDA_DEVICE_ORDER=PCI_BUS_ID.",
        )


def has_slurm_gpu(env: Mapping[str, str]) -> bool:
    return bool(env.get("SLURM_STEP_GPUS") or env.get("SLURM_JOB_GPUS"))


def own_share(env: Mapping[str, str], device: VisibleGpu, ordinal: int | None) -> Limits:
    """Return the limits that a process's variables set on one of its GPUs.

    Where no memory entry names that GPU, the smallest counts, so that a move never raises a share.
    """
    as_seen = VisibleGpu(ordinal, device.uuid)
    entries = [each.rpartition("=") for each in env.get(MEMORY_VARIABLE, "").split(",") if each]
    sizes = [size for name, _, size in entries if as_seen.is_called(name.strip())]
    try:
        limits = [
            Limits.from_variables(f"0={size.strip()}", None)
            for size in sizes or [size for _, _, size in entries]
        ]
        limits.append(Limits.from_variables(None, env.get(THREADS_VARIABLE) or None))
    except UsageError as error:
        raise UsageError(
            f"the caller's share is unclear: {error.cause}", "Correct or unset it."
        ) from None
    return lowest(limits)
