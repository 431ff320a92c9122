"""Asks the driver about a GPU without ever waiting on it for long."""

import asyncio
from typing import TypeVar

from mps_agent.errors import AgentError
from mps_agent.gpu.model import Gpus, Usage
from mps_agent.system import procfs
from mps_agent.system.logs import Complaint, Log
from mps_agent.system.waiting import in_thread, within

T = TypeVar("T")
START_DEADLINE = 60.0  # without persistence mode the driver takes seconds per GPU


async def answer(call: "asyncio.Future[T]") -> T:
    """The result of a start-up call to the driver."""
    if not await within(START_DEADLINE, [call]):
        raise AgentError(
            f"NVML did not answer within {START_DEADLINE:.0f} s. Look for Xid errors in `dmesg`."
        )
    return call.result()


class Meter:
    """At most one call is in flight, so a hung driver costs one thread."""

    def __init__(self, gpus: Gpus, uuid: str, log: Log) -> None:
        self._gpus, self._uuid = gpus, uuid
        self._complaint = Complaint(log, "reading the GPU's processes")
        self._call: asyncio.Future[Usage] | None = None
        self.usage: Usage | None = None  # None is unknown, which never means unused
        self._visible: set[int] = set()

    def clients(self) -> set[int]:
        """The last sample's MPS clients, less those seen to have exited since."""
        if self.usage is None:
            return set()
        return self.usage.mps_clients.keys() - {p for p in self._visible if not procfs.exists(p)}

    async def sample(self, deadline: float = 1.0) -> Usage | None:
        if self._call is None or self._call.done():
            self._call = in_thread(self._gpus.usage, self._uuid)
        call = self._call
        if await within(deadline, [call]) and not call.exception():
            self._complaint.worked()
            self.usage = call.result()
            self._visible = set(filter(procfs.exists, self.usage.mps_clients))
        else:
            self._complaint.failed(call.exception() if call.done() else "NVML does not answer")
            self.usage = None
        return self.usage
