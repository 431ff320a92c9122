"""This module reads Kubernetes quantities exactly, in which `2G` is not `2Gi`."""

from fractions import Fraction


def parse_quantity(text: str) -> Fraction | None:
    """Return a quantity's value, which for memory is in bytes, or None if it is no quantity."""
    from kubernetes.utils import parse_quantity  # here, since the package is slow to load

    try:
        amount = parse_quantity(text)
        # An annotation can have any exponent, and its fraction would take for ever to compute.
        return Fraction(amount) if abs(amount.adjusted()) < 100 else None
    except (ValueError, ArithmeticError):
        return None
