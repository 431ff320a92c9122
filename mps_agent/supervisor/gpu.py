"""Keeps a group's GPU as decided: sampled and in its compute mode, or closed for a reset."""

import asyncio

from mps_agent.linux.logs import Log
from mps_agent.model.errors import AgentError
from mps_agent.nvml.device import DEADLINE, Device
from mps_agent.supervisor.usage import UsageTracker


class GpuControl:
    """Makes a group's calls to its GPU, so that no sample opens a GPU that was just closed."""

    def __init__(self, device: Device, usage: UsageTracker, log: Log) -> None:
        self._device, self._usage, self._log = device, usage, log
        self._turn = asyncio.Lock()
        self.exclusive: bool | None = None  # the compute mode that was last tried
        self.mode_problem: str | None = None
        self.released = False

    async def tend(self, exclusive: bool | None) -> bool:
        """Sample the GPU and set its mode, unless that is None. Say if orphans were ended."""
        async with self._turn:
            self.released = False
            ended, _ = await asyncio.gather(
                self._usage.sample_and_end_idle_orphans(), self._set_mode(exclusive, DEADLINE)
            )
        return ended

    async def restore_mode(self, deadline: float) -> None:
        await self._set_mode(False, deadline)
        if self.mode_problem:
            self._log.error("%s; `mps-agent reap` tries again", self.mode_problem.rstrip("."))

    async def release(self) -> None:
        """Leave nothing of the agent's on the GPU. Raises AgentError."""
        async with self._turn:
            if not self.released:
                await self.restore_mode(DEADLINE)
                self._usage.forget()
                await self._device.release()
                self.released = True

    async def _set_mode(self, exclusive: bool | None, deadline: float) -> None:
        if exclusive is None:
            return
        try:
            await self._device.set_exclusive(exclusive, deadline)
            self.mode_problem = None
        except AgentError as error:
            self.mode_problem = str(error)
        self.exclusive = exclusive
