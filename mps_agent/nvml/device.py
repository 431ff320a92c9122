"""Gives a group its GPU, and never waits for the driver beyond a deadline.

The exclusive compute mode outlives a process, so the one from before is kept on disk.
"""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Collection
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from mps_agent.linux import files, procfs
from mps_agent.linux.clock import clock
from mps_agent.linux.processinfo import ProcessInfo, process_info
from mps_agent.model.errors import AgentError, raise_if_shortage
from mps_agent.model.gpu import Usage, is_mig_uuid
from mps_agent.model.paths import compute_mode_record
from mps_agent.model.status import HostBooking
from mps_agent.nvml.api import EXCLUSIVE_PROCESS, GpuLost, Gpus, NoSuchGpu
from mps_agent.service.deadlines import SingleFlight
from mps_agent.service.logs import FailureLog, Log, log


class ComputeMode:
    """Sets and restores one GPU's mode, which outlives a process. Its methods block."""

    def __init__(self, gpus: Gpus, root: Path, uuid: str) -> None:
        self._gpus = gpus
        self._uuid = uuid
        self._path = compute_mode_record(root, uuid)
        self._record = files.LiveFile(self._path)
        self._previous: int | None = None  # set while the change is ours to undo

    def needs_restoring(self) -> bool:
        return self._to_restore() is not None

    def make_exclusive(self) -> None:
        mode = self._gpus.compute_mode(self._uuid)
        # An agent under another root had made it exclusive before us, and has now left.
        is_ours_now = self._previous == EXCLUSIVE_PROCESS and mode != EXCLUSIVE_PROCESS
        if self._previous is None or is_ours_now or not self._path.exists():
            previous = mode if is_ours_now else self._to_restore()
            if previous is None and self._path.exists():
                raise AgentError("another mps-agent holds this GPU's compute mode", "Stop it.")
            previous = mode if previous is None else previous
            try:
                self._path.parent.mkdir(exist_ok=True)
                self._record.write(b"%d\n" % previous)
            except OSError as error:
                raise AgentError(f"cannot record the compute mode: {error.strerror}") from error
            self._previous = previous
        self._set(EXCLUSIVE_PROCESS, mode)

    def restore(self) -> None:
        previous = self._to_restore()
        if previous is not None:
            if previous != EXCLUSIVE_PROCESS:  # or we have changed nothing
                self._set(previous, self._gpus.compute_mode(self._uuid))
            with contextlib.suppress(OSError):
                files.remove(self._path)
            self._record.close()
            self._previous = None

    def _to_restore(self) -> int | None:
        """Return the mode from before our own change, or that of an agent that crashed."""
        return _abandoned(self._path) if self._previous is None else self._previous

    def _set(self, wanted: int, present: int) -> None:
        if wanted != present:
            self._gpus.set_compute_mode(self._uuid, wanted)
            if (found := self._gpus.compute_mode(self._uuid)) != wanted:
                raise AgentError(f"the compute mode reads back {found} after being set to {wanted}")


def abandoned_modes(root: Path) -> list[str]:
    """List the GPUs that a dead agent left in exclusive mode."""
    records = compute_mode_record(root).glob("[!.]*")
    return [path.name for path in records if _abandoned(path) is not None]


def _abandoned(record: Path) -> int | None:
    """Return the mode to go back to, if a dead agent left a record."""
    if not os.path.lexists(record) or files.has_live_writer(record):
        return None
    try:
        text = files.read_live(record, 16)[0].strip()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise_if_shortage(error)
        text = b""
    if text in (b"0", b"1", b"2", b"3"):
        return int(text)
    log.warning("%s is corrupt, so the GPU goes back to the default compute mode", record)
    return 0


DEADLINE = 2.0
RELEASE_DEADLINE = 10.0
REOPEN_AFTER = 30.0
_GONE = (GpuLost, NoSuchGpu)


class Sample(Struct, frozen=True):
    """One look at the processes on a GPU."""

    usage: Usage | None = None  # None is unknown, which never means unused
    processes: dict[int, ProcessInfo] = {}
    taken_at: float = 0.0
    bookings: list[HostBooking] = []
    failure: str | None = None  # why `usage` is unknown
    lost: str | None = None  # why NVML has no GPU to ask
    is_removed: bool = False  # it is a MIG instance that is gone, which says nothing of its card
    # NVML is asked these only after an Xid.
    damaged: bool | None = None
    asks_for_recovery: bool | None = None


class Device:
    def __init__(
        self, gpus: Gpus, uuid: str, root: Path, log: Log, bookings: Callable[[], list[HostBooking]]
    ) -> None:
        self._gpus = gpus
        self._bookings = bookings
        self._uuid = uuid
        self._mode = ComputeMode(gpus, root, uuid)
        self._failure_log = FailureLog(log, "reading the GPU's processes")
        self._samples = SingleFlight()
        self._changes = SingleFlight()
        self._lost_since: float | None = None
        self._xid_reads = SingleFlight()
        self._xids: deque[int] = deque()  # a call that misses its deadline still adds to these

    async def xids(self) -> list[int]:
        """Return the Xids that have come since the last call, whatever a sample is waiting for."""
        with contextlib.suppress(AgentError, OSError):  # the samples tell what is wrong
            await self._xid_reads.run(
                DEADLINE, lambda: self._xids.extend(self._gpus.xids(self._uuid))
            )
        return [self._xids.popleft() for _ in range(len(self._xids))]

    async def sample(self, also: Collection[int], last: Sample, after_xid: bool) -> Sample:
        """List the GPU's processes. Those in `also` are identified even if NVML omits them."""
        failure: AgentError | str | None
        try:
            sample, failure = await self._samples.run(DEADLINE, self._take, also, last, after_xid)
        except OSError as error:  # a time-out is one too, without words
            sample = Sample(processes=last.processes, bookings=last.bookings)
            failure = error.strerror or "NVML does not answer"
        self._failure_log.about([failure] if failure else [])
        cause = failure.cause if isinstance(failure, AgentError) else failure
        return replace(sample, failure=cause)

    def exited(self, sample: Sample) -> set[int]:
        """Return the processes of a sample that have exited since."""
        return {pid for pid in sample.processes if not procfs.exists(pid)}

    async def set_exclusive(self, exclusive: bool, deadline: float) -> None:
        """Set the exclusive compute mode, or restore the one from before. Raises AgentError."""
        try:
            if exclusive:
                await self._changes.run(deadline, self._mode.make_exclusive)
            elif self._mode.needs_restoring():
                await self._changes.run(deadline, self._mode.restore)
        except TimeoutError:
            raise AgentError("NVML does not answer about the compute mode") from None
        except OSError as error:
            raise AgentError(f"cannot change the compute mode: {error.strerror}") from None

    async def release(self) -> None:
        """Close the GPU, so that it can be reset. Raises AgentError."""
        try:
            await self._changes.run(RELEASE_DEADLINE, self._gpus.release, self._uuid)
        except TimeoutError:
            raise AgentError("NVML hangs, so the agent still has the GPU open.") from None

    def _take(
        self, also: Collection[int], last: Sample, after_xid: bool
    ) -> tuple[Sample, AgentError | None]:
        now = clock()
        usage = failure = damaged = asks = None
        with contextlib.suppress(AgentError):  # the next call tells what matters
            self._start_nvml_anew_if_due(now)
        try:
            usage = self._gpus.usage(self._uuid)
            if after_xid:
                asks = self._gpus.asks_for_recovery(self._uuid)
                damaged = asks or self._gpus.shows_damage(self._uuid)
        except AgentError as error:
            failure = error
        lost = failure.cause if isinstance(failure, _GONE) else None
        self._lost_since = (self._lost_since or now) if lost else None
        pids = {*also, *usage.mps_clients, *usage.others, *usage.graphics} if usage else also
        found = {pid: info for pid in pids if (info := process_info(pid, last.processes.get(pid)))}
        is_removed = isinstance(failure, NoSuchGpu) and is_mig_uuid(self._uuid)
        sample = Sample(usage, found, now, self._bookings(), lost=lost, is_removed=is_removed)
        return replace(sample, damaged=damaged, asks_for_recovery=asks), failure

    def _start_nvml_anew_if_due(self, now: float) -> None:
        """NVML goes on calling a GPU lost until the library is started again."""
        if self._lost_since and now - self._lost_since > REOPEN_AFTER:
            self._lost_since = now
            self._gpus.release(self._uuid)
