"""This module defines what `doctor` reports. Scripts may rely on the ids."""

from typing import Literal

from msgspec import Struct

from mps_agent.model.limits import Limits

# `node-agent` is the pod of the device plugin or of the DRA driver.
Place = Literal["host", "reservation", "node-agent", "client", "cluster", "pod"]


class Finding(Struct, frozen=True):
    """A finding is one thing that is wrong, with its cure."""

    id: str
    severity: Literal["error", "warning"]
    message: str
    cure: str
    group: str | None = None


def error(id: str, message: str, cure: str) -> Finding:
    return Finding(id, "error", message, cure)


def warning(id: str, message: str, cure: str) -> Finding:
    return Finding(id, "warning", message, cure)


def cause_and_cure(text: object) -> tuple[str, str]:
    """Split an error's message, which has the cause in its first sentence."""
    cause, _, cure = str(text).partition(". ")
    return cause, cure or "See the runbook."


class Report(Struct, frozen=True, kw_only=True):
    """A report is the whole output of `doctor`."""

    version: int = 1
    place: Place
    ok: bool
    summary: str
    limits: Limits | None = None  # a client's; None where it would not join MPS
    findings: list[Finding]
