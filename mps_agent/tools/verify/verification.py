"""This module refuses a GPU that is not free, then runs checks and questions."""

import asyncio
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import psutil
from msgspec import Struct

from mps_agent.linux.procfs import describe
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.gpu import Gpu
from mps_agent.model.status import GpuStatus, State
from mps_agent.model.text import listing
from mps_agent.nvml import discovery
from mps_agent.nvml.api import Gpus
from mps_agent.rundir.status import read_all
from mps_agent.supervisor.manager import Backend
from mps_agent.tools.verify import questions
from mps_agent.tools.verify.checks import Checks, Outcome
from mps_agent.tools.verify.scratch import PLENTY_MIB, ScratchGroup

_FAILURES = (AgentError, OSError, psutil.Error)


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


class Report(Struct, kw_only=True):
    """A report is the whole output of `verify`."""

    version: int = 1
    ok: bool = False
    gpu: GpuStatus
    checks: list[Check] = []
    questions: list[Question] = []


def free_gpu(gpus: Gpus, which: int | str, root: Path) -> Gpu:
    async def look() -> tuple[Gpu, list[int]]:
        try:
            inventory = await discovery.discover(gpus, [which])
            if not inventory.total:
                raise AgentError("NVML shows none. Check `nvidia-smi -L`.")
        except AgentError as error:
            cause = str(error).partition(" Without a GPU")[0]  # the simulator proves nothing
            raise AgentError(f"there is no GPU to verify: {cause}") from None
        gpu = await inventory.lookups[which]
        usage = await discovery.ask(gpus.usage, gpu.uuid)
        return gpu, sorted({*usage.mps_clients, *usage.others})

    gpu, users = asyncio.run(look())
    if gpu.blocker:
        raise UsageError(gpu.blocker)
    if gpu.memory_mib < PLENTY_MIB + 512:
        raise AgentError(f"{gpu} is too small to exceed a limit on. Use one with 4 GiB.")
    for group in read_all(root):
        if group.gpu.uuid == gpu.uuid and group.state not in (State.STOPPED, State.UNSUPERVISED):
            raise AgentError(
                f"{gpu} is in use as group {group.name}. First run `mps-agent stop {group.name}`."
            )
    if users:
        raise AgentError(
            f"{gpu} is in use by {listing(map(describe, users))}. Choose an idle one with --gpu."
        )
    return gpu


class Verification:
    """A verification runs every check and question on one GPU, and tells each result."""

    def __init__(self, driver: Backend, gpu: Gpu, tell: Callable[[Check | Question], None]) -> None:
        self._gpu = gpu
        self._programs = driver.find_programs()
        self._tell = tell
        self._report = Report(gpu=gpu.status())

    def run(self) -> Report:
        os.umask(0o022)
        with tempfile.TemporaryDirectory(prefix="mps-verify-", dir="/tmp") as root:
            os.chmod(root, 0o755)
            scratch = ScratchGroup(Path(root), self._gpu, self._programs)
            try:
                self._on(scratch)
            finally:
                scratch.stop_agent()
        self._report.ok = all(check.passed for check in self._report.checks)
        return self._report

    def _on(self, scratch: ScratchGroup) -> None:
        try:
            with scratch.client() as plain:  # no daemon is there yet
                checks = Checks(scratch, plain.sms)
        except AgentError as error:
            raise AgentError(
                f"CUDA fails on {self._gpu} even without MPS: {error}. Check the driver."
            ) from None
        if not self._check(checks.start):
            return
        limited = self._check(checks.memory_cap)
        self._check(checks.raised_variable)
        self._check(checks.sm_count)
        self._check(checks.unequal_clients)
        self._check(checks.accounting)
        self._check(checks.recovery)
        self._check(checks.reaping)
        for question in questions.ALL:
            scratch.stop_agent()  # a question may leave its server unfit for the next
            self._ask(question, scratch, limited)

    def _check(self, check: Callable[[], Outcome]) -> bool:
        try:
            passed, detail = check()
        except _FAILURES as error:
            passed = False
            detail = str(error)
        self._report.checks.append(Check(check.__name__, passed, detail))
        self._tell(self._report.checks[-1])
        return passed

    def _ask(
        self, ask: Callable[[ScratchGroup], questions.Answer], scratch: ScratchGroup, limited: bool
    ) -> None:
        try:
            found, detail = ask(scratch) if limited else (None, "the memory cap does not hold")
        except _FAILURES as error:
            found = None
            detail = str(error)
        self._report.questions.append(Question(ask.__name__, ask.__doc__ or "", found, detail))
        self._tell(self._report.questions[-1])
