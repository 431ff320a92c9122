"""Calls the real driver, through NVIDIA's `pynvml`."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import psutil
import pynvml
from msgspec import Struct
from msgspec.structs import replace

from mps_agent.model.errors import AgentError
from mps_agent.model.gpu import Gpu, MigInstance, Usage, is_mig_uuid
from mps_agent.model.limits import MIB
from mps_agent.nvml.api import GpuLost, NoSuchGpu, Unsupported
from mps_agent.service.deadlines import start_thread

T = TypeVar("T")
_START_FAILURES = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: (
        "NVML (libnvidia-ml.so.1) was not found",
        "Install the NVIDIA driver; in a container, add `utility` to NVIDIA_DRIVER_CAPABILITIES. "
        "Without a GPU, try `mps-agent run --simulate`.",
    ),
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: (
        "the NVIDIA driver is not loaded",
        "Load it (`modprobe nvidia`) and check `nvidia-smi`. Without a GPU, try `mps-agent run "
        "--simulate`.",
    ),
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "NVML and the loaded NVIDIA driver differ in version",
        "Reload the driver or reboot.",
    ),
}
_MISSING = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_UNKNOWN = (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_INVALID_ARGUMENT)
_LOST = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_MAX_XIDS = 100_000  # in one call, so that an endless stream cannot hold it
_SM_WINDOW = 3.0
_WHOLE_CARD = 0xFFFFFFFF  # in an event, in place of a MIG instance's id
_NO_INSTANCE = (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_NO_PERMISSION)


class _EventSet(Struct, frozen=True):
    """Collects a card's Xids, for the card itself or for one of its MIG instances."""

    handle: Any
    instance: MigInstance | None

    def is_concerned(self, event: Any) -> bool:
        return not self.instance or (
            event.gpuInstanceId in (_WHOLE_CARD, self.instance.gpu_instance)
            and event.computeInstanceId in (_WHOLE_CARD, self.instance.compute_instance)
        )


class Nvml:
    """`Gpus` on the real library, which it starts at the first call."""

    def __init__(self) -> None:
        self._idle = threading.Condition()
        self._calls = 0
        self._started = False
        self._bus: list[str] = []
        self._indexes: dict[str, int] = {}
        self._slots: dict[str, tuple[int, int]] = {}  # each MIG instance's card and slot
        self._event_sets: dict[str, _EventSet | None] = {}  # by UUID; None if it reports no Xids
        self._listeners: dict[str, threading.Lock] = {}  # the GPUs whose Xids are wanted
        self._unread: dict[str, list[int]] = {}  # what a release found in other GPUs' sets

    def count(self) -> int:
        if self._started and self._bus != _gpus_on_the_bus():
            self.release("")  # the library lists the GPUs only as it starts
        with self._session():
            return int(pynvml.nvmlDeviceGetCount())

    def uuid(self, index: int) -> str:
        with self._device(index) as device:
            return str(pynvml.nvmlDeviceGetUUID(device))

    def describe(self, which: int | str) -> Gpu:
        with self._device(which) as device:
            card = _card(device, which)
            in_mig_mode = _in_mig_mode(card)
            # In MIG mode, the card's own memory takes a privilege to read.
            read = _if_known if in_mig_mode else _if_supported
            memory = read(pynvml.nvmlDeviceGetMemoryInfo, card)
            capability = _if_supported(pynvml.nvmlDeviceGetCudaComputeCapability, card)
            gpu = Gpu(
                index=which if isinstance(which, int) else pynvml.nvmlDeviceGetIndex(card),
                uuid=pynvml.nvmlDeviceGetUUID(card),
                name=_if_supported(pynvml.nvmlDeviceGetName, card) or "unnamed",
                memory_mib=(memory.total if memory else psutil.virtual_memory().total) // MIB,
                driver_version=_if_known(pynvml.nvmlSystemGetDriverVersion),
                compute_capability=capability and tuple(capability),
                mig=in_mig_mode,
                minor=_if_known(pynvml.nvmlDeviceGetMinorNumber, card),
                reserved_mib=_if_known(_reserved_mib, card),
                has_own_memory=memory is not None,
                sms=_sms(_if_known(pynvml.nvmlDeviceGetNumGpuCores, card), capability),
                numa_nodes=_if_known(_numa_nodes, card) or (),
            )
            self._indexes[gpu.uuid] = gpu.index
            if is_mig_uuid(which):
                return _describe_instance(device, gpu)
            slots = dict(_instances(card, gpu)) if in_mig_mode else {}
        self._slots |= {each.uuid: (gpu.index, slot) for slot, each in slots.items()}
        return replace(gpu, instances=tuple(slots.values()))

    def xids(self, uuid: str) -> list[int]:
        self._listeners.setdefault(uuid, threading.Lock())
        with self._session():
            self._listen(uuid)
            return self._unread.pop(uuid, []) + _drain(self._event_sets.get(uuid))

    def asks_for_recovery(self, uuid: str) -> bool:
        with self._device(uuid) as device:
            return bool(_if_supported(_recovery_action, _card(device, uuid)))

    def shows_damage(self, uuid: str) -> bool:
        with self._device(uuid) as device:
            return bool(_if_supported(_ecc_errors, _card(device, uuid)))

    def usage(self, uuid: str) -> Usage:
        with self._device(uuid) as device:
            clients = _memory(pynvml.nvmlDeviceGetMPSComputeRunningProcesses(device))
            compute = _memory(pynvml.nvmlDeviceGetComputeRunningProcesses(device))
            if compute.keys() - clients.keys():
                # The second list may hold clients too, and one may have joined in between.
                clients |= _memory(pynvml.nvmlDeviceGetMPSComputeRunningProcesses(device))
            others = {pid: mib for pid, mib in compute.items() if pid not in clients}
            drawing = _memory(_if_supported(pynvml.nvmlDeviceGetGraphicsRunningProcesses, device))
            graphics = {
                pid: drawing[pid] for pid in drawing.keys() - clients.keys() - others.keys()
            }
            is_used = clients or others or graphics
            return Usage(clients, others, _sm_percent(device) if is_used else {}, graphics)

    def compute_mode(self, uuid: str) -> int:
        with self._device(uuid) as device:
            return int(pynvml.nvmlDeviceGetComputeMode(device))

    def set_compute_mode(self, uuid: str, mode: int) -> None:
        with self._device(uuid, "set the compute mode of") as device:
            pynvml.nvmlDeviceSetComputeMode(device, mode)

    def cap_cgroup(self, uuid: str, cgroup: str, mib: int) -> int:
        path = os.fsencode(cgroup)
        with self._device(uuid, "limit a cgroup on") as device:
            # No soft limit: it leaks into the cgroup's ancestors when the cgroup is deleted.
            wanted = pynvml.c_nvmlSetMemoryLimits_v1_t(path, 0, mib * MIB)
            pynvml.nvmlDeviceSetMemoryLimits_v1(device, wanted)
            found = pynvml.c_nvmlGetMemoryLimits_v1_t(path)
            pynvml.nvmlDeviceGetMemoryLimits_v1(device, found)
            return int(found.hardLimit) // MIB

    def release(self, uuid: str) -> None:
        """Close all handles, as NVML cannot close one. The other GPUs lose none of their Xids."""
        self._listeners.pop(uuid, None)
        with self._idle:
            if not self._idle.wait_for(lambda: not self._calls, timeout=5):
                raise AgentError("an NVML call hangs, so the agent still has the GPU open.")
            if self._started:
                self._started = False
                while self._event_sets:
                    other, events = self._event_sets.popitem()
                    if events:
                        self._unread.setdefault(other, []).extend(_drain(events))
                        _if_known(pynvml.nvmlEventSetFree, events.handle)
                with contextlib.suppress(pynvml.NVMLError):
                    pynvml.nvmlShutdown()
            self._unread.pop(uuid, None)  # they would be blamed on the GPU after its reset
        for other in list(self._listeners):  # each in a thread, since any of them may hang
            start_thread(functools.partial(self._listen, other))

    def _listen(self, uuid: str) -> None:
        """Have the driver collect a GPU's Xids from now on, if they are wanted and it can."""
        with contextlib.suppress(AgentError, KeyError), self._session(), self._listeners[uuid]:
            if uuid not in self._event_sets:
                with self._device(uuid) as device:
                    instance = _instance_of(device) if is_mig_uuid(uuid) else None
                    events = _if_supported(_listen_for_xids, _card(device, uuid))
                    self._event_sets[uuid] = _EventSet(events, instance) if events else None

    @contextlib.contextmanager
    def _session(self) -> Iterator[None]:
        try:
            with self._idle:
                if not self._started:
                    self._bus = _gpus_on_the_bus()
                    pynvml.nvmlInit()
                    self._started = True
                self._calls += 1
            try:
                yield
            finally:
                with self._idle:
                    self._calls -= 1
                    self._idle.notify_all()
        except pynvml.NVMLError as error:
            other = f"NVML does not start: {error}", "Check `nvidia-smi`."
            raise AgentError(*_START_FAILURES.get(error.value, other)) from error

    @contextlib.contextmanager
    def _device(self, which: int | str, doing: str = "read") -> Iterator[Any]:
        device = None
        with self._session():
            try:
                device = self._handle(which)
                yield device
            except pynvml.NVMLError as error:
                if device is None and error.value in _UNKNOWN:
                    raise NoSuchGpu.called(which) from error
                if error.value in _LOST:
                    raise GpuLost(f"NVML cannot {doing} GPU {which}: {error}") from error
                denied = error.value == pynvml.NVML_ERROR_NO_PERMISSION
                cure = "It takes root with CAP_SYS_ADMIN." if denied else "Check `nvidia-smi`."
                kind = Unsupported if error.value in _MISSING else AgentError
                raise kind(f"NVML cannot {doing} GPU {which}: {error}", cure) from error

    def _handle(self, which: int | str) -> Any:
        if isinstance(which, int):
            return pynvml.nvmlDeviceGetHandleByIndex(which)
        # A search by UUID opens other GPUs on its way, also sick ones and those we let go of.
        with contextlib.suppress(KeyError, pynvml.NVMLError):
            if which in self._slots:  # another instance may have taken the slot
                index, slot = self._slots[which]
                card = pynvml.nvmlDeviceGetHandleByIndex(index)
                device = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, slot)
            else:
                device = pynvml.nvmlDeviceGetHandleByIndex(self._indexes[which])
            if pynvml.nvmlDeviceGetUUID(device) == which:
                return device
        return pynvml.nvmlDeviceGetHandleByUUID(which)


def _card(device: Any, name: int | str) -> Any:
    """Return the card that a MIG instance is on. Any other GPU is its own card."""
    if is_mig_uuid(name):
        return pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device)
    return device


def _instance_of(device: Any) -> MigInstance:
    return MigInstance(
        pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device)),
        pynvml.nvmlDeviceGetGpuInstanceId(device),
        pynvml.nvmlDeviceGetComputeInstanceId(device),
    )


def _instances(device: Any, card: Gpu) -> Iterator[tuple[int, Gpu]]:
    """Yield a card's MIG instances with their slots, which have gaps."""
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(device)):
        try:
            handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(device, slot)
            yield slot, _describe_instance(handle, card)
        except pynvml.NVMLError as error:
            if error.value not in _NO_INSTANCE:
                raise


def _describe_instance(device: Any, card: Gpu) -> Gpu:
    attributes = pynvml.nvmlDeviceGetAttributes_v2(device)
    physical = pynvml.nvmlDeviceGetMemoryInfo(device).total // MIB
    # The compute instances of one GPU instance share its memory, so each counts on its own part.
    own = physical * attributes.computeInstanceSliceCount // attributes.gpuInstanceSliceCount
    return replace(
        card,
        uuid=pynvml.nvmlDeviceGetUUID(device),
        name=pynvml.nvmlDeviceGetName(device),
        memory_mib=own,
        physical_mib=physical,
        mig=False,
        reserved_mib=None,
        has_own_memory=True,
        sms=attributes.multiprocessorCount,
        instance=_instance_of(device),
    )


def _sm_percent(device: Any) -> dict[int, int]:
    since = int((time.time() - _SM_WINDOW) * 1e6)
    # An error is also how NVML says that no kernel has run.
    samples = _if_known(pynvml.nvmlDeviceGetProcessUtilization, device, since) or ()
    return {sample.pid: sample.smUtil for sample in sorted(samples, key=lambda s: s.timeStamp)}


def _if_known(call: Callable[..., T], *args: Any) -> T | None:
    """Make a call whose answer a GPU can be supervised without."""
    try:
        return call(*args)
    except pynvml.NVMLError:
        return None


def _numa_nodes(device: Any) -> tuple[int, ...]:
    # Linux has at most 1024 nodes, which is 16 words of the mask.
    mask = pynvml.nvmlDeviceGetMemoryAffinity(device, 16, pynvml.NVML_AFFINITY_SCOPE_NODE)
    return tuple(node for node in range(64 * len(mask)) if mask[node // 64] >> node % 64 & 1)


def _if_supported(call: Callable[[Any], T], device: Any) -> T | None:
    """Make a call that some GPUs or drivers lack. Any other failure is raised."""
    try:
        return call(device)
    except pynvml.NVMLError as error:
        if error.value in _MISSING:
            return None
        raise


def _in_mig_mode(device: Any) -> bool:
    modes = _if_supported(pynvml.nvmlDeviceGetMigMode, device)
    return bool(modes and modes[0] == pynvml.NVML_DEVICE_MIG_ENABLE)


def _reserved_mib(device: Any) -> int:
    return -(-int(pynvml.nvmlDeviceGetMemoryInfo(device, pynvml.nvmlMemory_v2).reserved) // MIB)


def _sms(cores: int | None, capability: tuple[int, int] | None) -> int | None:
    """Work out the SMs, which NVML does not give for a whole GPU."""
    if not (cores and capability):
        return None
    return cores // (64 if tuple(capability) <= (8, 0) else 128) or None


def _listen_for_xids(device: Any) -> Any:
    events = pynvml.nvmlEventSetCreate()
    try:
        pynvml.nvmlDeviceRegisterEvents(device, pynvml.nvmlEventTypeXidCriticalError, events)
    except pynvml.NVMLError:
        _if_known(pynvml.nvmlEventSetFree, events)
        raise
    return events


def _drain(events: _EventSet | None) -> list[int]:
    found: list[int] = []
    with contextlib.suppress(pynvml.NVMLError):  # a time-out, or a loss that a sample reports
        for _ in range(_MAX_XIDS):
            if events is None:
                break
            if events.is_concerned(event := pynvml.nvmlEventSetWait_v2(events.handle, 0)):
                found.append(int(event.eventData))
    return found


def _recovery_action(device: Any) -> int:
    """Return what the driver asks for to recover the GPU. That is 0 for nothing, or before r560."""
    (field,) = pynvml.nvmlDeviceGetFieldValues(device, [pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
    return int(field.value.uiVal) if field.nvmlReturn == pynvml.NVML_SUCCESS else 0


def _ecc_errors(device: Any) -> int:
    """Count the uncorrected memory errors since the GPU's last reset."""
    kind = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
    return int(pynvml.nvmlDeviceGetTotalEccErrors(device, kind, pynvml.NVML_VOLATILE_ECC))


def _gpus_on_the_bus() -> list[str]:
    with contextlib.suppress(OSError):
        return sorted(os.listdir("/proc/driver/nvidia/gpus"))
    return []


def _memory(processes: list[Any] | None) -> dict[int, int | None]:
    return {p.pid: p.usedGpuMemory and p.usedGpuMemory // MIB for p in processes or ()}
