"""The config file, read into the same words that flags give. Nothing here knows the GPUs."""

import codecs
import difflib
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from mps_agent.model.errors import UsageError
from mps_agent.model.limits import PRIORITIES, is_none, parse_memory, parse_percentage
from mps_agent.model.paths import check_group_name
from mps_agent.model.text import listing

DEFAULT_PATH = Path("/etc/mps-agent/config.toml")
MAX_BYTES = 1 << 18

Layer = Mapping[str, Any]  # key to parsed value, for the keys that were given


def parse_gpu(text: str) -> int | str:
    """An index, or a UUID in NVML's spelling."""
    text = text.strip()
    if re.fullmatch(r"[0-9]{1,4}", text):
        return int(text)
    if match := re.fullmatch(r"(?:gpu-)?([0-9a-f]{8}(?:-[0-9a-z]+)+)|gpu-([-\w]+)", text.lower()):
        return f"GPU-{match[1] or match[2]}"
    raise UsageError(f"{text!r} is not a GPU's index or UUID. `nvidia-smi -L` lists them.")


def _gpus(text: str) -> list[int | str]:
    return [] if text.strip().lower() == "all" else [parse_gpu(word) for word in text.split(",")]


def _one_of(*words: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if (word := re.sub("[_ ]", "-", text.strip().lower())) not in words:
            raise UsageError(f"{text!r} is not one of {listing(words)}.")
        return word

    return parse


def _switch(text: str) -> bool:
    return _one_of("true", "false")(text) == "true"


def _priority(text: str) -> int:
    return int(text) if text in ("0", "1") else PRIORITIES.index(_one_of(*PRIORITIES)(text))


def _seconds(text: str) -> float:
    if not (match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?s?", text.strip())):
        raise UsageError(f"{text!r} is not a number of seconds.")
    return float(match[1])


def _port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or not 0 < int(text) < 65536:
        raise UsageError(f"{text!r} is not a port. Give a number from 1 to 65535.")
    return int(text)


_Parsers = dict[str, Callable[[str], object]]
GROUP_KEYS: _Parsers = {
    "memory_limit": lambda text: None if is_none(text) else parse_memory(text),
    "thread_percentage": lambda text: None if is_none(text) else parse_percentage(text),
    "client_priority": _priority,
    "start_server": _switch,
    "multi_user": _switch,
    "compute_mode": _one_of("keep", "exclusive"),
}
HOST_KEYS: _Parsers = {
    "gpus": _gpus,
    "drain_timeout": _seconds,
    "metrics_port": _port,
    "address": str.strip,
    "log_format": _one_of("text", "json"),
}
SECTION_KEYS: _Parsers = {"group": check_group_name, **GROUP_KEYS}


class Config(Struct, frozen=True):
    defaults: Layer = {}
    sections: Mapping[int | str, Layer] = {}  # by GPU


def parse_flags(options: Mapping[str, Any]) -> Layer:
    """From a command's parsed options. Most have their key's name."""
    keys = SECTION_KEYS | HOST_KEYS
    given = {key: options.get(key) for key in keys} | {"gpus": list(options["gpu"] or ()) or None}
    for key in ("start_server", "multi_user"):
        given[key] = None if options[f"no_{key}"] is None else not options[f"no_{key}"]
    return {key: keys[key](_as_text(value)) for key, value in given.items() if value is not None}


def read_config(path: Path) -> Config:
    try:
        with path.open("rb") as file:
            return parse_config(file.read(MAX_BYTES + 1))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Check --config.") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def parse_config(data: bytes) -> Config:
    if len(data) > MAX_BYTES:
        raise UsageError(f"the file is larger than {MAX_BYTES} bytes.")
    document = _toml(_decode(data))
    tables = document.pop("gpu", {})
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        raise UsageError(
            "`gpu` holds one table per GPU, such as [gpu.0]. To choose GPUs, write gpus = [0, 1]."
        )
    sections: dict[int | str, Layer] = {}
    for name, table in tables.items():
        if (gpu := parse_gpu(name)) in sections:
            raise UsageError(f"there are two tables for GPU {gpu}. Keep one.")
        sections[gpu] = _layer(table, SECTION_KEYS, f"gpu.{name}.")
    return Config(_layer(document, GROUP_KEYS | HOST_KEYS, ""), sections)


def _decode(data: bytes) -> str:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # No value is outside ASCII, so a comment in another encoding does no harm.
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    return re.sub(r"\r+\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")


def _toml(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        at = re.search(r"at line ([0-9]+)", str(error))
        line = (text.split("\n")[int(at[1]) - 1] if at else text.rstrip().split("\n")[-1]).strip()
        raise UsageError(
            f"this is not TOML: {error}: {line[:80]!r}. Each key is given once, and text goes in "
            'straight quotes, as in memory_limit = "2G".'
        ) from None


def _layer(table: Mapping[str, object], keys: _Parsers, prefix: str) -> Layer:
    layer: dict[str, object] = {}
    for spelt, value in table.items():
        key = spelt.lower().replace("-", "_")
        if key not in keys:
            raise UsageError(f"unknown key {prefix}{spelt}. {_hint(key, value, keys)}")
        if key in layer:
            raise UsageError(f"{prefix}{key} is given twice. Keep one.")
        try:
            if isinstance(value, dict) or (isinstance(value, list) and key != "gpus"):
                raise UsageError("give one value, not a list or table.")
            layer[key] = keys[key](_as_text(value))
        except UsageError as error:
            raise UsageError(f"{prefix}{spelt}: {error}") from None
    return layer


def _hint(key: str, value: object, keys: _Parsers) -> str:
    if key in HOST_KEYS:
        return "It is for the whole host: move it above the first [gpu.N] table."
    if key == "group":
        return "It names one GPU's group: move it under [gpu.N]."
    if key == "root":
        return "Every command needs it, so set MPS_AGENT_ROOT instead."
    if isinstance(value, dict):
        return "Defaults go at the top of the file, and one GPU's settings under [gpu.N]."
    return f"The nearest valid one is {difflib.get_close_matches(key[:100], keys, 1, 0)[0]}."


def _as_text(value: object) -> str:
    """So that 50, "50" and a flag all take one path."""
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
