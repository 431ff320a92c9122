"""Borrows an idle GPU, runs the whole verification on it, and reports the results."""

import asyncio
import contextlib
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import psutil
from msgspec import Struct

from mps_agent import __version__
from mps_agent.linux.procfs import describe
from mps_agent.model.codes import Code
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.gpu import Gpu
from mps_agent.model.paths import GroupPaths
from mps_agent.model.status import GpuStatus, State
from mps_agent.model.text import listing, plain
from mps_agent.nvml.api import Gpus
from mps_agent.nvml.inventory import Inventory, ask
from mps_agent.rundir import admin
from mps_agent.rundir.status import read_all
from mps_agent.supervisor.root import Backend
from mps_agent.tools.verify import measurements, questions
from mps_agent.tools.verify.checks import Checks, Outcome
from mps_agent.tools.verify.scratch import PLENTY_MIB, ScratchGroup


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


_FAILURES = (AgentError, OSError, psutil.Error, subprocess.TimeoutExpired)
T = TypeVar("T")


def suitable_gpu(gpus: Gpus, which: int | str) -> Gpu:
    async def look() -> Gpu:
        try:
            inventory = Inventory(gpus)
            await inventory.look([which])
            if not inventory.total:
                raise AgentError("NVML shows none", "Check `nvidia-smi -L`.")
        except AgentError as error:
            # The error's own cure may name the simulator, which proves nothing.
            cure = "Check the driver with `nvidia-smi -L`."
            raise AgentError(f"there is no GPU to verify: {error.cause}", cure) from None
        return await inventory.lookups[which]

    gpu = asyncio.run(look())
    if gpu.instances:
        uuids = listing(each.uuid for each in gpu.instances)
        raise UsageError(f"{gpu} is in MIG mode", f"Give --gpu one of its instances: {uuids}.")
    if gpu.blocker:
        raise gpu.blocker
    if gpu.memory_mib < PLENTY_MIB + 512:
        raise AgentError(f"{gpu} is too small to exceed a limit on", "Use one with 4 GiB.")
    return gpu


@contextlib.contextmanager
def borrowed(gpus: Gpus, gpu: Gpu, root: Path, tell: Callable[[str], None]) -> Iterator[None]:
    """Refuse a GPU that is in use. If it has an idle group, keep that stopped meanwhile."""
    cure = "Choose an idle one with --gpu."
    with contextlib.ExitStack() as afterwards:
        for group in read_all(root):
            if group.gpu.uuid != gpu.uuid or group.state in (State.STOPPED, State.UNSUPERVISED):
                continue
            if pods := [f"{each.namespace}/{each.name}" for each in group.tenants]:
                raise AgentError(f"{gpu} is in use by {listing(pods)}", cure)
            if group.clients:
                pids = (each.pid for each in group.clients)
                raise AgentError(f"{gpu} is in use by {listing(map(describe, pids))}", cure)
            if group.reason_code == Code.GPU_UNHEALTHY:  # `start` would count as its reset
                raise AgentError(f"{gpu} is unhealthy: {group.reason}", group.advice)
            paths = GroupPaths(root, group.name)
            tell(f"{group.name} is stopped meanwhile. If this is killed, run `start` on it.")
            admin.ask(paths, admin.Stop(), tell)
            afterwards.callback(_start_again, paths, tell)
        usage = asyncio.run(ask(gpus.usage, gpu.uuid))
        if users := sorted({*usage.mps_clients, *usage.others}):
            raise AgentError(f"{gpu} is in use by {listing(map(describe, users))}", cure)
        yield


def _start_again(paths: GroupPaths, tell: Callable[[str], None]) -> None:
    try:
        admin.ask(paths, admin.Start(), tell)
    except AgentError as error:  # this must not cost the report
        tell(str(error))


class Verification:
    def __init__(
        self, driver: Backend, gpu: Gpu, other_libcuda: Path, tell: Callable[[Result], None]
    ) -> None:
        self._other_libcuda = other_libcuda
        self._gpu = gpu
        self._programs = driver.find_programs()
        self._nvml = driver.gpus
        self._tell = tell
        self._report = Report(gpu=gpu.status())

    def run(self) -> Report:
        os.umask(0o022)
        with tempfile.TemporaryDirectory(prefix="mps-verify-", dir="/tmp") as root:
            os.chmod(root, 0o755)
            scratch = ScratchGroup(Path(root), self._gpu, self._programs, self._nvml)
            scratch.other_libcuda = self._other_libcuda
            try:
                self._on(scratch)
            finally:
                scratch.stop_agent()
        self._report.ok = all(check.passed for check in self._report.checks)
        self._report.table_row = table_row(self._report)
        return self._report

    def _on(self, scratch: ScratchGroup) -> None:
        try:
            scratch.count_sms()
        except AgentError as error:
            raise AgentError(
                f"CUDA fails on {self._gpu} even without MPS: {error}", "Check the driver."
            ) from None
        why_not = self._run_checks(Checks(scratch))
        for step in questions.ALL:
            skipped = None if step in questions.ALWAYS else why_not
            answer, detail = _attempt(step, scratch, skipped)
            question = Question(step.__name__, step.__doc__ or "", answer, detail)
            self._report.questions.append(question)
            self._tell(self._report.questions[-1])
        for measure, unit in measurements.UNITS.items():
            value, detail = _attempt(measure, scratch, why_not)
            result = Measurement(measure.__name__, measure.__doc__ or "", value, unit, detail)
            self._report.measurements.append(result)
            self._tell(result)

    def _run_checks(self, checks: Checks) -> str | None:
        """Run the checks, and return why further clients would show nothing, if that is so."""
        if not self._check(checks.start):
            return "the group does not start"
        limited = self._check(checks.memory_cap)
        self._check(checks.raised_variable)
        self._check(checks.sm_count)
        self._check(checks.unequal_clients)
        self._check(checks.accounting)
        self._check(checks.recovery)
        self._check(checks.reaping)
        self._check(checks.live_lower)
        self._check(checks.live_raise)
        self._check(checks.live_from_none)
        return None if limited else "the memory cap does not hold"

    def _check(self, check: Callable[[], Outcome]) -> bool:
        try:
            passed, detail = check()
        except _FAILURES as error:
            passed = False
            detail = str(error)
        self._report.checks.append(Check(check.__name__, passed, detail))
        self._tell(self._report.checks[-1])
        return passed


def _attempt(
    step: Callable[[ScratchGroup], tuple[T, str]], scratch: ScratchGroup, why_not: str | None
) -> tuple[T | None, str]:
    """Return a question's or a measurement's result, or None and the reason that there is none."""
    scratch.stop_agent()  # the step before may have left its server unfit for this one
    if why_not:
        return None, why_not
    try:
        return step(scratch)
    except _FAILURES as error:
        return None, str(error)
