"""These functions read settings from text. Each raises UsageError, with the cure."""

import re
from collections.abc import Callable
from fractions import Fraction
from typing import TypeVar

from mps_agent.model.errors import UsageError
from mps_agent.model.limits import PRIORITIES, is_none, parse_memory
from mps_agent.model.text import listing

T = TypeVar("T")
_FOREVER = 1e9  # seconds
_ANY_SIZE = 1 << 40  # MiB
MAX_GPUS = 256


def or_none(parse: Callable[[str], T]) -> Callable[[str], T | None]:
    """Make a parser that also takes the word `none`."""
    return lambda text: None if is_none(text) else parse(text)


def one_of(*words: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if (word := re.sub("[_ ]", "-", text.strip().lower())) not in words:
            raise UsageError(f"{text!r} is not one of {listing(words)}")
        return word

    return parse


def whole_number(least: int, most: int = 10**9) -> Callable[[str], int]:
    def parse(text: str) -> int:
        digits = text.strip()
        if not re.fullmatch(r"\+?[0-9]{1,10}", digits) or not least <= int(digits) <= most:
            raise UsageError(f"{text!r} is not a whole number from {least} to {most}")
        return int(digits)

    return parse


def seconds(least: float = 0) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if (number := float(text.strip().removesuffix("s"))) >= least:
                return min(number, _FOREVER)
        except ValueError:
            pass
        raise UsageError(f"{text!r} is not a number of seconds, from {least:g} up")

    return parse


def size(text: str) -> int:
    """Read a size in MiB."""
    limit = parse_memory(text)
    if limit.of_gpu:
        raise UsageError(f"{text!r} is a share", "Write a size, such as 512M.")
    return min(limit.numerator // limit.denominator, _ANY_SIZE)


def size_or_auto(text: str) -> int | None:
    return None if text.strip().lower() == "auto" else size(text)


def headroom(text: str) -> int | None:
    return 0 if text.strip().lower() in ("0", "none") else size_or_auto(text)


def factor(text: str) -> float:
    """Read a factor. At 100 even a share of 1% has every thread, so more counts as that."""
    digits = text.strip()
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,20})?", digits) or float(digits) < 1:
        raise UsageError(f"{text!r} is not a factor", "Give a number from 1 up, such as 1.5.")
    return min(round(float(digits), 2), 100.0)


def age(text: str) -> float:
    """Read a span such as `2h` or `1h30m`, as kubectl takes it, into seconds."""
    units = {"s": 1, "m": 60, "h": 3600, "d": 86400}
    part = r"([0-9]{1,9}(?:\.[0-9]{1,9})?)([smhd])"
    if not re.fullmatch(f"(?:{part}){{1,4}}", text.strip()):
        raise UsageError(f"{text!r} is not an age", "Write one such as 90s, 30m, 2h or 7d.")
    return sum(float(number) * units[unit] for number, unit in re.findall(part, text))


def part(text: str) -> Fraction:
    """Read a part of a GPU, written as `2/100`."""
    match = re.fullmatch(r"([0-9]{1,9}) ?/ ?([0-9]{1,9})", text.strip())
    if not (match and 0 < int(match[1]) <= int(match[2])):
        raise UsageError(f"{text!r} is not a part of a GPU", "Write one such as 1/4, up to 1/1.")
    return Fraction(int(match[1]), int(match[2]))


def switch(text: str) -> bool:
    return one_of("true", "false")(text) == "true"


def priority(text: str) -> str:
    """Read a client priority, by its name or by NVIDIA's number."""
    return PRIORITIES[int(text)] if text in ("0", "1") else one_of(*PRIORITIES)(text)


def gpu(text: str) -> int | str:
    """Read a GPU's index, or its UUID into NVML's spelling."""
    text = text.strip()
    if re.fullmatch(r"[0-9]{1,4}", text):
        return int(text)
    if match := re.fullmatch(r"mig-([0-9a-f]{8}(?:-[0-9a-f]+)+)", text.lower()):
        return f"MIG-{match[1]}"
    if match := re.fullmatch(r"(?:gpu-)?([0-9a-f]{8}(?:-[0-9a-z]+)+)|gpu-([-\w]+)", text.lower()):
        return f"GPU-{match[1] or match[2]}"
    raise UsageError(f"{text!r} is not a GPU's index or UUID", "`nvidia-smi -L` lists them.")


def could_be_a_gpu(name: int | str) -> bool:
    """Say whether a GPU of this index or UUID could appear, where there is none now."""
    if isinstance(name, int):
        return name < MAX_GPUS
    return bool(re.fullmatch(r"(GPU|MIG)-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", name))


def gpus(words: list[str]) -> list[int | str]:
    """Read a list of GPUs. The word `all` gives the empty list."""
    text = ",".join(words)
    if text.count(",") >= MAX_GPUS:
        raise UsageError(f"the list names more than {MAX_GPUS} GPUs", "Write `all`, or name fewer.")
    return [] if text.strip().lower() == "all" else [gpu(word) for word in text.split(",")]


def cdi_kind(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z][-.\w]*/[A-Za-z][-.\w]*", text.strip(), re.ASCII):
        raise UsageError(f"{text!r} is not a CDI kind", "Write one such as nvidia.com/gpu.")
    return text.strip()


def pairs(words: list[str]) -> dict[str, str]:
    for word in words:
        if "=" not in word[1:]:
            raise UsageError(f"{word!r} is not of the form KEY=VALUE.")
    return dict(word.split("=", 1) for word in words)
