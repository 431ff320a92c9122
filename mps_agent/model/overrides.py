"""Describes what an operator has changed by hand."""

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from mps_agent.model.limits import Limits


class Override(Struct, frozen=True):
    value: Annotated[int, Meta(ge=1, le=1 << 30)] | None  # 0 would erase the limit
    configured: int | None  # what it replaced


class Overrides(Struct, frozen=True, kw_only=True):
    """These changes are kept in `orders.json`, so that they outlast the agent."""

    version: int = 1
    gpu: str
    stopped: bool = False
    memory_mib: Override | None = None
    thread_percentage: Override | None = None

    def __post_init__(self) -> None:
        if self.thread_percentage and (self.thread_percentage.value or 0) > 100:
            raise ValueError("the thread percentage is above 100")

    def under(self, configured: Limits) -> "Overrides":
        """Drop each override whose configured value has changed since it was made."""

        def kept(override: Override | None, now: int | None) -> Override | None:
            return override if override and override.configured == now else None

        return replace(
            self,
            memory_mib=kept(self.memory_mib, configured.memory_mib),
            thread_percentage=kept(self.thread_percentage, configured.thread_percentage),
        )

    def limits(self, configured: Limits) -> Limits:
        memory = self.memory_mib
        threads = self.thread_percentage
        return Limits(
            memory.value if memory else configured.memory_mib,
            threads.value if threads else configured.thread_percentage,
        )

    def with_limits(self, wanted: Limits, configured: Limits) -> "Overrides":
        def override(value: int | None, base: int | None) -> Override | None:
            return None if value == base else Override(value, base)

        return replace(
            self,
            memory_mib=override(wanted.memory_mib, configured.memory_mib),
            thread_percentage=override(wanted.thread_percentage, configured.thread_percentage),
        )
