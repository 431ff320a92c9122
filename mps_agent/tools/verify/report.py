"""This module declares what `verify` reports, and makes it a row of the table in docs/verify.md."""

from msgspec import Struct

from mps_agent import __version__
from mps_agent.model.status import GpuStatus
from mps_agent.model.text import plain


class Check(Struct, frozen=True):
    """This is the outcome of one check."""

    id: str
    passed: bool
    detail: str


class Question(Struct, frozen=True):
    """This is one question, and this driver's answer to it."""

    id: str
    question: str
    answer: str | None  # None where it could not be settled
    detail: str


class Measurement(Struct, frozen=True):
    """This is one figure, measured on this GPU."""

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
    """A report is the whole output of `verify`."""

    version: int = 1
    ok: bool = False
    gpu: GpuStatus
    checks: list[Check] = []
    questions: list[Question] = []
    measurements: list[Measurement] = []
    table_row: str = ""


def table_row(report: Report) -> str:
    """Return the report as one Markdown row, with `?` for whatever is not known."""
    failed = [check.id for check in report.checks if not check.passed]
    cells = [
        report.gpu.name,
        report.gpu.driver_version,
        __version__,
        f"failed: {', '.join(failed)}" if failed else "passed",
        *(question.answer for question in report.questions),
        *(measurement.figure for measurement in report.measurements),
    ]
    return "| " + " | ".join(plain(cell or "?").replace("|", "\\|") for cell in cells) + " |"
