"""Asks the driver about a GPU without ever waiting on it for long."""

import asyncio
import time
from collections.abc import Collection
from typing import TypeVar

from msgspec import Struct

from mps_agent.linux import procfs
from mps_agent.linux.logs import FailureLog, Log
from mps_agent.linux.processinfo import ProcessInfo, process_info
from mps_agent.linux.waiting import SingleFlight, within
from mps_agent.model.errors import AgentError
from mps_agent.model.gpu import Gpus, Usage

T = TypeVar("T")
START_DEADLINE = 60.0  # without persistence mode the driver takes seconds per GPU
SAMPLE_DEADLINE = 2.0


async def answer(call: "asyncio.Future[T]") -> T:
    """The result of a start-up call to the driver."""
    if not await within(START_DEADLINE, [call]):
        raise AgentError(
            f"NVML did not answer within {START_DEADLINE:.0f} s. Look for Xid errors in `dmesg`."
        )
    return call.result()


class Sample(Struct, frozen=True):
    usage: Usage | None = None  # None is unknown, which never means unused
    facts: dict[int, ProcessInfo] = {}
    taken_at: float = 0.0


class Meter:
    def __init__(self, gpus: Gpus, uuid: str, log: Log) -> None:
        self._gpus, self._uuid = gpus, uuid
        self._failure_log = FailureLog(log, "reading the GPU's processes")
        self._calls = SingleFlight()
        self.last = Sample()

    def clients(self) -> set[int]:
        """The last sample's MPS clients, less those seen to have exited since."""
        usage, facts = self.last.usage or Usage(), self.last.facts
        return {pid for pid in usage.mps_clients if pid not in facts or procfs.exists(pid)}

    def forget(self) -> None:
        self.last = Sample()

    async def sample(self, also: Collection[int]) -> Sample:
        """`also`: processes to identify even if the driver does not list them."""
        failure: object
        try:
            self.last, failure = await self._calls.run(SAMPLE_DEADLINE, self._take, also)
        except TimeoutError:
            self.last, failure = Sample(facts=self.last.facts), "NVML does not answer"
        if failure:
            self._failure_log.failed(failure)
        else:
            self._failure_log.worked()
        return self.last

    def _take(self, also: Collection[int]) -> tuple[Sample, AgentError | None]:
        now, usage, failure = time.monotonic(), None, None
        try:
            usage = self._gpus.usage(self._uuid)
        except AgentError as error:
            failure = error
        pids = {*also, *usage.mps_clients, *usage.others} if usage else also
        known = self.last.facts
        facts = {pid: found for pid in pids if (found := process_info(pid, known.get(pid)))}
        return Sample(usage, facts, now), failure
