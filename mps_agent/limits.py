"""Sizes and shares, in exact arithmetic.

NVIDIA's daemon reads `1.5G` as one MiB and `abc` as no limit, so nothing that a user typed
reaches it: everything becomes whole MiB and whole percent here.
"""

import re

from msgspec import Struct

from mps_agent.errors import UsageError

MIB = 1 << 20
_UNITS = {"k": 1 << 10, "m": MIB, "g": 1 << 30, "t": 1 << 40}
_QUANTITY = re.compile(r"(?=\.?\d)(\d{0,18})(?:\.(\d{0,18}))? ?(%|[kmgt]i?b?|)", re.ASCII)
_SIZE_CURE = "Write a size such as 2G or 512M, or a share of the GPU such as 25%."


class Limits(Struct, frozen=True):
    """What one client may use. None is no limit."""

    memory_mib: int | None = None
    thread_percentage: int | None = None

    def __str__(self) -> str:
        memory, threads = self.memory_mib, self.thread_percentage
        return "{} and {}".format(
            "no memory limit" if memory is None else f"{memory} MiB",
            "no thread limit" if threads is None else f"{threads}% of threads",
        )


class MemoryLimit(Struct, frozen=True):
    """A memory limit as written: a ratio of MiB, or of the GPU's memory."""

    text: str
    numerator: int
    denominator: int
    of_gpu: bool

    def mib(self, total_mib: int) -> int:
        mib = self.numerator * (total_mib if self.of_gpu else 1) // self.denominator
        if mib > total_mib:
            raise UsageError(
                f"the memory limit {self.text} is more than the GPU's {total_mib} MiB. "
                f"Ask for at most {total_mib}M, or for a share such as 50%."
            )
        if mib < 1:
            raise UsageError(f"the memory limit {self.text} is less than 1 MiB. {_SIZE_CURE}")
        return mib


def parse_memory(text: str) -> MemoryLimit:
    """Read `2G`, `2Gi`, `2GB`, `1.5g`, `512MiB` (all binary, as NVIDIA's) or `25%`."""
    text = text.strip()
    match = _QUANTITY.fullmatch(text.lower())
    if not match:
        raise UsageError(f"the memory limit {text!r} is not a size. {_SIZE_CURE}")
    whole, decimals, unit = match.groups("")
    numerator, denominator = int(whole + decimals), 10 ** len(decimals)
    if not unit:
        raise UsageError(f"the memory limit {text!r} has no unit. {_SIZE_CURE}")
    if unit == "%":
        if not 0 < numerator <= 100 * denominator:
            raise UsageError(
                f"the memory limit {text!r} is out of range. Give a share above 0% and up to 100%."
            )
        return MemoryLimit(text, numerator, 100 * denominator, of_gpu=True)
    if numerator * _UNITS[unit[0]] < denominator * MIB:
        raise UsageError(f"the memory limit {text!r} is less than 1 MiB. {_SIZE_CURE}")
    return MemoryLimit(text, numerator * _UNITS[unit[0]], denominator * MIB, of_gpu=False)


def parse_percentage(text: str) -> int:
    match = re.fullmatch(r"(\d{1,3})(?:\.0*)? ?%?", text.strip(), re.ASCII)
    if not match or not 1 <= int(match[1]) <= 100:
        raise UsageError(
            f"the thread percentage {text!r} is not valid. Give a whole number from 1 to 100."
        )
    return int(match[1])


class LimitRequest(Struct, frozen=True):
    """Limits as asked for, before the GPU is known."""

    memory: MemoryLimit | None = None
    thread_percentage: int | None = None

    @classmethod
    def parse(cls, memory: str | None, threads: str | None) -> "LimitRequest":
        return cls(
            None if memory is None else parse_memory(memory),
            None if threads is None else parse_percentage(threads),
        )

    def on(self, total_mib: int) -> Limits:
        return Limits(self.memory.mib(total_mib) if self.memory else None, self.thread_percentage)
