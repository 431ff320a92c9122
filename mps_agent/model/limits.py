"""Computes sizes and shares in exact arithmetic.

NVIDIA's daemon reads `1.5G` as one MiB and `abc` as no limit, so nothing that a user typed
reaches it: everything becomes whole MiB and whole percent here.
"""

import re
from collections.abc import Sequence

from msgspec import Struct

from mps_agent.model.errors import UsageError

MIB = 1 << 20
CONTEXT_MIB = 100  # a bare CUDA context takes up to this much of a client's limit
PIPE_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY"
MEMORY_VARIABLE = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
THREADS_VARIABLE = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
BOOKING_VARIABLE = "MPS_AGENT_BOOKING"
PRIORITIES = ("normal", "below-normal")  # by NVIDIA's number
_UNITS = {"k": 1 << 10, "m": MIB, "g": 1 << 30, "t": 1 << 40}
_QUANTITY = re.compile(r"(?=\.?\d)(\d{0,18})(?:\.(\d{0,18}))? ?(%|[kmgt]i?b?|)", re.ASCII)
_SIZE_CURE = "Write a size such as 2G or 512M, or a share of the GPU such as 25%."


class Limits(Struct, frozen=True):
    """Limits say what one client may use. None is no limit."""

    memory_mib: int | None = None
    thread_percentage: int | None = None

    def __str__(self) -> str:
        memory = self.memory_mib
        threads = self.thread_percentage
        return "{} and {}".format(
            "no memory limit" if memory is None else f"{memory} MiB",
            "no thread limit" if threads is None else f"{threads}% of threads",
        )

    def covers(self, share: "Limits") -> bool:
        """Say whether a client under these limits can get all of the share."""
        return highest([self, share]).normal() == self.normal()

    def filled_from(self, other: "Limits") -> "Limits":
        """Return these limits, with the other's wherever these have none."""
        memory = self.memory_mib
        threads = self.thread_percentage
        return Limits(memory or other.memory_mib, threads or other.thread_percentage)

    def normal(self) -> "Limits":
        """Return these limits with 100% of the threads spelt as no limit."""
        threads = self.thread_percentage
        return Limits(self.memory_mib, None if threads == 100 else threads)

    def variables(self) -> dict[str, str]:
        """Return CUDA's variables. Device 0 is the only one that a daemon or its client sees."""
        memory = self.memory_mib
        threads = self.thread_percentage
        return {
            **({MEMORY_VARIABLE: f"0={memory}M"} if memory else {}),
            **({THREADS_VARIABLE: str(threads)} if threads else {}),
        }

    @classmethod
    def from_variables(cls, memory: str | None, threads: str | None) -> "Limits":
        """Read CUDA's variables. A fraction of a percent is rounded down, but not to 0."""
        size = re.fullmatch(r"0=([1-9][0-9]{0,8})([MmGg])[Bb]?", memory or "")
        if memory is not None and not size:
            raise UsageError(f"{MEMORY_VARIABLE} is {memory!r}, and not of the form 0=7680M")
        return cls(
            int(size[1]) * (1024 if size[2] in "Gg" else 1) if size else None,
            None if threads is None else _threads_variable(threads),
        )


def _threads_variable(text: str) -> int:
    number = re.fullmatch(r"(\d{1,3}(?:\.\d{0,18})?) ?%?", text.strip(), re.ASCII)
    if not number or not 0 < float(number[1]) <= 100:
        raise UsageError(f"{THREADS_VARIABLE} is {text!r}, and not a number above 0 and up to 100")
    return max(1, int(float(number[1])))


def refuse_tiny_share(mib: int | None, source: str, cure: str) -> None:
    """Refuse a memory limit under which no CUDA program could start. `source` gave the limit."""
    if mib is not None and mib < CONTEXT_MIB:
        raise UsageError(
            f"{source} gives {mib} MiB, and a CUDA context alone can take {CONTEXT_MIB} MiB", cure
        )


def highest(limits: Sequence[Limits]) -> Limits:
    def top(values: list[int | None]) -> int | None:
        return None if None in values else max(filter(None, values), default=None)

    return Limits(top([x.memory_mib for x in limits]), top([x.thread_percentage for x in limits]))


def lowest(limits: Sequence[Limits]) -> Limits:
    return Limits(
        min(filter(None, (x.memory_mib for x in limits)), default=None),
        min(filter(None, (x.thread_percentage for x in limits)), default=None),
    )


class ThreadRule(Struct, frozen=True):
    """Gives the thread percentage for a part of a GPU."""

    factor: float = 1  # it counts to two decimals
    least: int = 1

    def percentage(self, numerator: int, denominator: int) -> int:
        return min(100, max(self.least, round(100 * self.factor) * numerator // denominator))


PLAIN_THREADS = ThreadRule()


def share(
    numerator: int, denominator: int, total_mib: int, threads: ThreadRule = PLAIN_THREADS
) -> Limits:
    """Return a part of a GPU, rounded down so that shares that fit never exceed it."""
    return Limits(total_mib * numerator // denominator, threads.percentage(numerator, denominator))


class MemoryLimit(Struct, frozen=True):
    """A memory limit as it was written: a ratio of MiB, or of the GPU's memory."""

    text: str
    numerator: int
    denominator: int
    of_gpu: bool

    def mib(self, total_mib: int) -> int:
        mib = self.numerator * (total_mib if self.of_gpu else 1) // self.denominator
        if mib > total_mib:
            raise UsageError(
                f"the memory limit {self.text} is more than the GPU's {total_mib} MiB",
                f"Ask for at most {total_mib}M, or for a share such as 50%.",
            )
        if mib < 1:
            raise UsageError(f"the memory limit {self.text} is less than 1 MiB", _SIZE_CURE)
        return mib


def parse_memory(text: str) -> MemoryLimit:
    """Read `2G`, `2Gi`, `2GB`, `1.5g`, `512MiB` (all binary, as NVIDIA's) or `25%`."""
    text = text.strip()
    match = _QUANTITY.fullmatch(text.lower())
    if not match:
        raise UsageError(f"the memory limit {text!r} is not a size", _SIZE_CURE)
    whole, decimals, unit = match.groups("")
    numerator = int(whole + decimals)
    denominator = 10 ** len(decimals)
    if not unit:
        raise UsageError(f"the memory limit {text!r} has no unit", _SIZE_CURE)
    if unit == "%":
        if not 0 < numerator <= 100 * denominator:
            raise UsageError(
                f"the memory limit {text!r} is out of range",
                "Give a share above 0% and up to 100%.",
            )
        return MemoryLimit(text, numerator, 100 * denominator, of_gpu=True)
    if numerator * _UNITS[unit[0]] < denominator * MIB:
        raise UsageError(f"the memory limit {text!r} is less than 1 MiB", _SIZE_CURE)
    return MemoryLimit(text, numerator * _UNITS[unit[0]], denominator * MIB, of_gpu=False)


def parse_percentage(text: str) -> int:
    match = re.fullmatch(r"(\d{1,3})(?:\.0*)? ?%?", text.strip(), re.ASCII)
    if not match or not 1 <= int(match[1]) <= 100:
        raise UsageError(
            f"the thread percentage {text!r} is not valid", "Give a whole number from 1 to 100."
        )
    return int(match[1])


def is_none(text: str) -> bool:
    return text.strip().lower() == "none"


class LimitRequest(Struct, frozen=True):
    """Limits as they were asked for, before the GPU is known."""

    memory: MemoryLimit | None = None
    thread_percentage: int | None = None

    @classmethod
    def parse(cls, memory: str | None, threads: str | None) -> "LimitRequest":
        return cls(
            None if memory is None or is_none(memory) else parse_memory(memory),
            None if threads is None or is_none(threads) else parse_percentage(threads),
        )

    def on(self, total_mib: int) -> Limits:
        if self.memory is None:
            return Limits(None, self.thread_percentage)
        mib = self.memory.mib(total_mib)
        refuse_tiny_share(mib, f"the memory limit {self.memory.text}", "Ask for more.")
        return Limits(mib, self.thread_percentage)
