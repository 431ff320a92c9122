"""This module reads Kubernetes quantities."""

from fractions import Fraction


def parse_quantity(text: str) -> Fraction:
    from kubernetes.utils import parse_quantity as parse

    return Fraction(parse(text))
