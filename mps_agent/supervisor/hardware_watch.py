"""This module follows a GPU's Xids and NVML's errors, and marks a card that needs a reset."""

import asyncio

from msgspec.structs import replace

from mps_agent.linux.clock import clock
from mps_agent.nvml.device import Sample
from mps_agent.rundir.marks import ResetDue
from mps_agent.supervisor import hardware
from mps_agent.supervisor.adapters import Device, Mark
from mps_agent.supervisor.hardware import Hardware
from mps_agent.supervisor.recorder import EventRecorder


class HardwareWatch:
    def __init__(
        self, device: Device, mark: Mark[ResetDue], events: EventRecorder, before: Hardware | None
    ) -> None:
        self._mark = mark
        self._device = device
        self._events = events
        self.state = before or Hardware(reset_due=mark.value)
        mark.keep(self.state.reset_due)  # a full disk may lack it
        self.turn = asyncio.Lock()  # reading Xids opens the GPU, so it must not overlap a release

    async def read_xids(self) -> bool:
        """Fold in new Xids, and those that the card's other groups have seen. Say if any came."""
        async with self.turn:
            xids = await self._device.xids()
        self._events.add(hardware.xid_events(xids))
        before = self.state
        self._become(hardware.observe_xids(self._with_mark(), xids, clock()))
        return bool(xids) or self.state != before

    def note_sample(self, sample: Sample) -> None:
        self._become(hardware.observe(self._with_mark(), sample, clock()))
        failure = hardware.nvml_failure(self.state, sample, clock())
        self._events.follow("nvml", {failure.code: failure} if failure else {})

    def note_release(self) -> None:
        """Note that NVML is no longer asked, which is no failure of NVML's."""
        self.state = replace(self.state, failing_since=None)

    def note_reset(self) -> None:
        """Take an operator's word that the GPU has been reset."""
        self._mark.refresh()
        self._become(Hardware())

    def _with_mark(self) -> Hardware:
        return replace(self.state, reset_due=self._mark.refresh())

    def _become(self, state: Hardware) -> None:
        self.state = state
        self._mark.keep(state.reset_due)
