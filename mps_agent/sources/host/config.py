"""Reads the config file, with the same parsers that read flags."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from mps_agent.model import parsing
from mps_agent.model.errors import UsageError
from mps_agent.model.gpu import Gpu
from mps_agent.model.settings import RunSettings, Setting
from mps_agent.model.status import BookingRules
from mps_agent.supervisor.desired import Desired
from mps_agent.supervisor.selection import as_configured

DEFAULT_PATH = Path("/etc/mps-agent/config.toml")
MAX_BYTES = 1 << 18
MAX_DOTS = 256  # in a line; the TOML parser takes time and memory by the square of a key's parts

Layer = dict[str, object]  # key to parsed value, for the keys that were given
_Keys = Mapping[str, Setting[Any]]
TOP_KEYS: _Keys = {k: s for k, s in RunSettings.declared().items() if s.config in ("top", "both")}
TABLE_KEYS: _Keys = {
    k: s for k, s in RunSettings.declared().items() if s.config in ("table", "both")
}
USER_KEYS: _Keys = {"allowance": RunSettings.allowance}


class Config(Struct, frozen=True):
    """A config has the settings at the top of the file, and a table for some GPUs and users."""

    defaults: Layer = {}
    tables: Mapping[int | str, Layer] = {}
    allowances: dict[str, Any] = {}  # by a user's name or uid

    def settings_for(self, flags: RunSettings, gpu: Gpu) -> RunSettings:
        """A flag beats the GPU's table, which beats the top of the file."""
        if gpu.index in self.tables and gpu.card_uuid in self.tables:
            both = f"[gpu.{gpu.index}] and [gpu.{gpu.card_uuid}]"
            raise UsageError(f"{both} are the same GPU", "Keep one.")
        table = self.tables.get(gpu.index) or self.tables.get(gpu.card_uuid) or {}
        table = table | self.tables.get(gpu.uuid, {})  # a MIG instance's beats its card's
        return flags.over(self.defaults | table)

    def desired(self, flags: RunSettings, gpus: Sequence[Gpu]) -> list[Desired]:
        """Say what is wanted of each GPU."""
        if flags.group and len(gpus) > 1:
            raise UsageError(
                f"--group names one group, but there are {len(gpus)} GPUs", "Choose one with --gpu."
            )
        by_name: dict[str, Desired] = {}
        for gpu in gpus:
            settings = self.settings_for(flags, gpu)
            rules = BookingRules(settings.overbooking, settings.allowance, self.allowances)
            desired = as_configured(gpu, "run", settings, settings.group)
            desired = replace(desired, booking_rules=rules)
            if (other := by_name.setdefault(desired.name, desired)) is not desired:
                raise UsageError(
                    f"{other.gpu} and {gpu} are both in group {desired.name}",
                    "A group is one GPU: give each its own name.",
                )
        return list(by_name.values())


def read_config(path: Path) -> Config:
    try:
        with path.open(encoding="utf-8-sig") as file:  # `read_text` would never end on a device
            return parse_config(file.read(MAX_BYTES + 1))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}", "Check --config.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UsageError(f"{path}: line {line} is not UTF-8", "Save the file as UTF-8.") from None
    except UsageError as error:
        raise error.within(path) from None


def parse_config(text: str) -> Config:
    if len(text) > MAX_BYTES:
        raise UsageError(f"the file is larger than {MAX_BYTES} bytes")
    if any(line.count(".") > MAX_DOTS for line in text.split("\n")):
        raise UsageError(f"a line has more than {MAX_DOTS} dots", "No key is nested so deeply.")
    document = _toml(text)
    tables = document.pop("gpu", {})
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        raise UsageError(
            "`gpu` holds one table per GPU, such as [gpu.0]", "To choose GPUs, write gpus = [0, 1]."
        )
    by_gpu: dict[int | str, Layer] = {}
    for name, table in tables.items():
        if (gpu := parsing.gpu(name)) in by_gpu:
            raise UsageError(f"there are two tables for GPU {gpu}", "Keep one.")
        by_gpu[gpu] = _layer(table, TABLE_KEYS, f"gpu.{name}.")
    allowances = _allowances(document.pop("user", {}))
    return Config(_layer(document, TOP_KEYS, ""), by_gpu, allowances)


def _allowances(tables: object) -> dict[str, object]:
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        raise UsageError(
            "`user` holds one table per user, such as [user.alice]",
            'For everyone else, write allowance = "16G" at the top.',
        )
    layers = {name: _layer(table, USER_KEYS, f"user.{name}.") for name, table in tables.items()}
    return {name: layer["allowance"] for name, layer in layers.items() if layer}


def _toml(text: str) -> dict[str, Any]:
    import tomllib  # here, since an agent without a file starts faster without it

    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        at = re.search(r"at line ([0-9]+)", str(error))
        line = (text.split("\n")[int(at[1]) - 1] if at else text.rstrip().split("\n")[-1]).strip()
        raise UsageError(
            f"this is not TOML: {error}: {line[:80]!r}",
            'Each key is given once, and text goes in straight quotes, as in memory_limit = "2G".',
        ) from None


def _layer(table: Mapping[str, object], keys: _Keys, prefix: str) -> Layer:
    layer: dict[str, object] = {}
    for spelt, value in table.items():
        key = spelt.lower().replace("-", "_")
        if key not in keys:
            raise UsageError(f"unknown key {prefix}{spelt}", _hint(key, value, keys))
        if key in layer:
            raise UsageError(f"{prefix}{key} is given twice", "Keep one.")
        setting = keys[key]
        try:
            if isinstance(value, dict) or (isinstance(value, list) and not setting.repeatable):
                raise UsageError("give one value, not a list or table")
            # As text, so that 50, "50" and a flag all take one path.
            texts = [str(each) for each in value] if isinstance(value, list) else [str(value)]
            layer[key] = setting.parse(texts if setting.repeatable else texts[0])
        except UsageError as error:
            raise error.within(f"{prefix}{spelt}") from None
    return layer


def _hint(key: str, value: object, keys: _Keys) -> str:
    import difflib  # only a bad file needs it

    if keys is USER_KEYS:
        return 'A user has only an allowance. A name with a dot needs quotes: [user."j.doe"].'
    if key in TOP_KEYS:
        return "It is for the whole host: move it above the first [gpu.N] table."
    if key == "group":
        return "It names one GPU's group: move it under [gpu.N]."
    if key == "root":
        return "Every command needs it, so set MPS_AGENT_ROOT instead."
    if isinstance(value, dict):
        return "Defaults go at the top of the file, and one GPU's settings under [gpu.N]."
    alike = [each for each in keys if each[:4] == key[:4]] or keys  # people shorten the end
    return f"The nearest valid one is {difflib.get_close_matches(key[:100], alike, 1, 0)[0]}."
