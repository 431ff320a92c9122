"""The ceiling of a group with tenants. Pure.

The control pipe has no command for one client, so the ceiling is the largest share. It rises at
once, but falls only after a hold-down: a client keeps for life what it got, and a tenant that
has passed its gate may not have been seen yet.
"""

from collections.abc import Sequence

from msgspec import Struct

from mps_agent.model.limits import Limits, highest


class Ceiling(Struct, frozen=True):
    needed: Limits = Limits()  # while tenants are unknown, the whole GPU
    held: tuple[tuple[Limits, float], ...] = ()  # earlier needs, and when each is let go

    def after(self, shares: Sequence[Limits], now: float, hold_down: float) -> "Ceiling":
        """`shares` is empty while there are no MPS tenants, or none are known."""
        needed = highest(shares)
        held = self.held if needed == self.needed else (*self.held, (self.needed, now + hold_down))
        return Ceiling(needed, tuple((old, until) for old, until in held if until > now))

    @property
    def limits(self) -> Limits:
        return highest([self.needed, *(old for old, _ in self.held)])
