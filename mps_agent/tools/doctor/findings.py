"""This module defines what `doctor` reports. Scripts may rely on the ids."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from mps_agent.model.limits import Limits
from mps_agent.model.reasons import Code
from mps_agent.model.status import Violation
from mps_agent.model.text import count

# `node-agent` is the pod of the device plugin or of the DRA driver.
Place = Literal["host", "reservation", "node-agent", "client", "cluster", "pod"]


class Finding(Struct, frozen=True):
    id: str
    severity: Literal["error", "warning"]
    message: str
    cure: str
    group: str | None = None


def error(id: str, message: str, cure: str) -> Finding:
    return Finding(id, "error", message, cure or Code.UNKNOWN.cure)


def warning(id: str, message: str, cure: str) -> Finding:
    return Finding(id, "warning", message, cure or Code.UNKNOWN.cure)


def of_violation(violation: Violation) -> Finding:
    return error(violation.kind.replace("_", "-"), violation.message, violation.cure)


class Report(Struct, frozen=True, kw_only=True):
    version: int = 1
    place: Place
    ok: bool
    summary: str
    limits: Limits | None = None  # a client's; None where it would not join MPS
    findings: list[Finding]


def has_no_error(findings: Sequence[Finding]) -> bool:
    return all(each.severity != "error" for each in findings)


def tally(place: Place, checked: str, findings: Sequence[Finding]) -> Report:
    """Return a report that counts the findings, with the errors first."""
    errors = sum(each.severity == "error" for each in findings)
    counts = f"{count(errors, 'error')}, {count(len(findings) - errors, 'warning')}"
    return Report(
        place=place,
        ok=not errors,
        summary=f"Checked {checked}: {counts}.",
        findings=sorted(findings, key=lambda each: each.severity),
    )
