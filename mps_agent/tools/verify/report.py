"""This module declares what `verify` reports, and makes it a row for docs/install/verify.md."""

from msgspec import Struct

from mps_agent import __version__
from mps_agent.model.status import GpuStatus
from mps_agent.model.text import plain


class Check(Struct, frozen=True):
    id: str
    passed: bool
    detail: str


class Question(Struct, frozen=True):
    id: str
    question: str
    answer: str | None  # None where it could not be settled
    detail: str


class Measurement(Struct, frozen=True):
    id: str
    description: str
    value: float | None  # None where it could not be measured
    unit: str
    detail: str

    @property
    def figure(self) -> str | None:
        return None if self.value is None else f"{self.value:.2f} {self.unit}"


Result = Check | Question | Measurement


class Report(Struct, kw_only=True):
    version: int = 1
    ok: bool = False
    gpu: GpuStatus
    checks: list[Check] = []
    questions: list[Question] = []
    measurements: list[Measurement] = []
    table_row: str = ""


# These answers show that a part of the agent does not work as the manual says.
_WORRYING = {
    "tenant_session": "no",
    "read_only_mount": "no",
    "daemon_death": "no",
    "cure_alone": "no",
    "wedge_beside_neighbour": "yes, unreported",
    "bf16_product": "no",
}


def table_row(report: Report) -> str:
    """Return the report as one Markdown row, with only what a reader must not miss."""
    failed = [check.id for check in report.checks if not check.passed]
    notes = [
        f"{each.id}: {each.answer}"
        for each in report.questions
        if each.answer and _WORRYING.get(each.id) == each.answer
    ]
    notes += [
        f"{each.id}: {each.figure}"
        for each in report.measurements
        if each.id == "excess_at_limit" and (each.value or 0) > 0
    ]
    unknown = [each.id for each in report.questions if each.answer is None]
    unknown += [each.id for each in report.measurements if each.value is None]
    cells = [
        report.gpu.name,
        report.gpu.driver_version,
        __version__,
        f"failed: {', '.join(failed)}" if failed else "passed",
        "; ".join(notes) or "nothing",
        ", ".join(unknown) or "nothing",
    ]
    return "| " + " | ".join(plain(cell or "?").replace("|", "\\|") for cell in cells) + " |"
