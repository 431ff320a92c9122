"""This module reads Kubernetes quantities exactly, in which `2G` is not `2Gi`."""

import re
from fractions import Fraction

_QUANTITY = re.compile(
    r"([-+]?(?:[0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})(?:[eE][-+]?[0-9]{1,2})?)"
    r"(?:([KMGTPE])i|([numkMGTPE]))?"
)


def parse_quantity(text: str) -> Fraction | None:
    """Return a quantity's value, which for memory is in bytes, or None if it is no quantity."""
    match = _QUANTITY.fullmatch(text)
    if not match:
        return None
    number, binary, decimal = match.groups()
    if (binary or decimal) and "e" in number.lower():  # an exponent takes the unit's place
        return None
    if binary:
        return Fraction(number) * Fraction(1024) ** (1 + "KMGTPE".index(binary))
    return Fraction(number) * Fraction(1000) ** ("num kMGTPE".index(decimal or " ") - 3)
