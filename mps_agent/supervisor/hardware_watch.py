"""This module follows a GPU's Xids and NVML's errors, and keeps a due reset for the next agent."""

import asyncio

from msgspec.structs import replace

from mps_agent.linux.clock import clock
from mps_agent.nvml.device import Sample
from mps_agent.supervisor import hardware
from mps_agent.supervisor.adapters import Device
from mps_agent.supervisor.hardware import Hardware
from mps_agent.supervisor.recorder import EventRecorder


class HardwareWatch:
    def __init__(self, device: Device, events: EventRecorder, before: Hardware | None) -> None:
        self._device = device
        self._events = events
        self.state = before or Hardware(reset_due=device.reset_due)
        self.turn = asyncio.Lock()  # reading Xids opens the GPU, so it must not overlap a release

    async def read_xids(self) -> bool:
        """Fold in the Xids that have come, and say whether there were any."""
        async with self.turn:
            xids = await self._device.xids()
        self._events.add(hardware.xid_events(xids))
        self._become(hardware.observe_xids(self.state, xids, clock()))
        return bool(xids)

    def note_sample(self, sample: Sample) -> None:
        self._become(hardware.observe(self.state, sample, clock()))
        failure = hardware.nvml_failure(self.state, sample, clock())
        self._events.follow("nvml", {failure.code: failure} if failure else {})

    def note_release(self) -> None:
        """Note that NVML is no longer asked, which is no failure of NVML's."""
        self.state = replace(self.state, failing_since=None)

    def note_reset(self) -> None:
        """Take an operator's word that the GPU has been reset."""
        self._become(Hardware())

    def _become(self, state: Hardware) -> None:
        self.state = state
        self._device.keep_reset_due(state.reset_due)
