"""Which GPUs `run` supervises, under which names and limits. Pure."""

from collections import ChainMap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from mps_agent.model.errors import UsageError
from mps_agent.model.gpu import Gpu
from mps_agent.model.limits import LimitRequest
from mps_agent.model.paths import GroupPaths
from mps_agent.sources.host.config import Config, Layer
from mps_agent.supervisor.desired import GroupSpec, Options

DEFAULTS: Layer = {
    "gpus": [],  # every suitable one
    "group": None,
    "memory_limit": None,
    "thread_percentage": None,
    "client_priority": 0,
    "start_server": True,
    "multi_user": True,
    "compute_mode": "keep",
    "drain_timeout": 0.0,
    "metrics_port": None,
    "address": None,
    "log_format": "text",
}


class Settings(Struct, frozen=True):
    """A flag beats a GPU's table, which beats the top of the file."""

    root: Path
    flags: Layer
    config: Config
    source: str = "run"

    def __getitem__(self, key: str) -> Any:
        return self._layered({})[key]

    def plan(self, gpus: Sequence[Gpu]) -> list[GroupSpec]:
        unique = list({gpu.uuid: gpu for gpu in gpus}.values())
        if "group" in self.flags and len(unique) > 1:
            raise UsageError(
                f"--group names one group, but there are {len(unique)} GPUs. Choose one with --gpu."
            )
        specs: dict[str, GroupSpec] = {}
        for spec in map(self._spec, unique):
            if (other := specs.setdefault(spec.paths.name, spec)) is not spec:
                raise UsageError(
                    f"{other.gpu} and {spec.gpu} are both in group {spec.paths.name}. "
                    "A group is one GPU: give each its own name."
                )
        return list(specs.values())

    def _spec(self, gpu: Gpu) -> GroupSpec:
        tables = self.config.sections
        if gpu.index in tables and gpu.uuid in tables:
            raise UsageError(f"[gpu.{gpu.index}] and [gpu.{gpu.uuid}] are the same GPU. Keep one.")
        own = self._layered(tables.get(gpu.index) or tables.get(gpu.uuid) or {})
        try:
            limits = LimitRequest(own["memory_limit"], own["thread_percentage"]).on(gpu.memory_mib)
        except UsageError as error:
            raise UsageError(f"{gpu}: {error}") from None
        options = Options(
            own["start_server"],
            own["multi_user"],
            own["compute_mode"] == "exclusive",
            self.source,
            own["client_priority"],
        )
        paths = GroupPaths(self.root, own["group"] or f"gpu{gpu.index}")
        return GroupSpec(paths, gpu, limits, options)

    def _layered(self, table: Layer) -> Layer:
        return ChainMap(*map(dict, (self.flags, table, self.config.defaults, DEFAULTS)))
