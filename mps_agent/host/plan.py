"""Which GPUs `run` supervises, under which names and limits. Pure."""

import re
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from mps_agent.errors import UsageError
from mps_agent.gpu.model import Gpu
from mps_agent.groups.paths import GroupPaths
from mps_agent.limits import LimitRequest
from mps_agent.supervisor.spec import GroupSpec, Options


def parse_gpu(text: str) -> int | str:
    """An index, or a UUID in NVML's spelling."""
    text = text.strip()
    if re.fullmatch(r"[0-9]{1,4}", text):
        return int(text)
    if match := re.fullmatch(r"(?:gpu-)?([0-9a-f]{8}(?:-[0-9a-z]+)+)|gpu-([-\w]+)", text.lower()):
        return f"GPU-{match[1] or match[2]}"
    raise UsageError(f"{text!r} is not a GPU's index or UUID. `nvidia-smi -L` lists them.")


class Settings(Struct, frozen=True):
    root: Path
    gpus: Sequence[int | str]  # empty: every suitable one
    group: str | None
    limits: LimitRequest
    options: Options
    drain_timeout: float
    metrics_port: int | None
    address: str | None

    def spec(self, gpu: Gpu) -> GroupSpec:
        try:
            limits = self.limits.on(gpu.memory_mib)
        except UsageError as error:
            raise UsageError(f"{gpu}: {error}") from None
        paths = GroupPaths(self.root, self.group or f"gpu{gpu.index}")
        return GroupSpec(paths, gpu, limits, self.options)

    def plan(self, gpus: Sequence[Gpu]) -> list[GroupSpec]:
        unique = list({gpu.uuid: gpu for gpu in gpus}.values())
        if self.group and len(unique) > 1:
            raise UsageError(
                f"--group names one group, but there are {len(unique)} GPUs. Choose one with --gpu."
            )
        return [self.spec(gpu) for gpu in unique]
