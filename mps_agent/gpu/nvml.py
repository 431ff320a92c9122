"""The real driver, through NVIDIA's `pynvml`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import pynvml

from mps_agent.errors import AgentError, UsageError
from mps_agent.gpu.model import Gpu, Usage
from mps_agent.limits import MIB

_START_FAILURES = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: (
        "NVML (libnvidia-ml.so.1) was not found. Install the NVIDIA driver; in a container, "
        "add `utility` to NVIDIA_DRIVER_CAPABILITIES. Without a GPU, try `mps-agent run "
        "--simulate`."
    ),
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: (
        "the NVIDIA driver is not loaded. Load it (`modprobe nvidia`) and check `nvidia-smi`. "
        "Without a GPU, try `mps-agent run --simulate`."
    ),
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "NVML and the loaded NVIDIA driver differ in version. Reload the driver or reboot."
    ),
}


class Nvml:
    def count(self) -> int:
        try:
            pynvml.nvmlInit()
            return int(pynvml.nvmlDeviceGetCount())
        except pynvml.NVMLError as error:
            other = f"NVML does not start: {error}. Check `nvidia-smi`."
            raise AgentError(_START_FAILURES.get(error.value, other)) from error

    def describe(self, which: int | str) -> Gpu:
        with _device(which) as device:
            return Gpu(
                index=which if isinstance(which, int) else pynvml.nvmlDeviceGetIndex(device),
                uuid=pynvml.nvmlDeviceGetUUID(device),
                name=pynvml.nvmlDeviceGetName(device),
                memory_mib=pynvml.nvmlDeviceGetMemoryInfo(device).total // MIB,
                driver_version=_driver_version(),
                compute_capability=tuple(pynvml.nvmlDeviceGetCudaComputeCapability(device)),
                mig=_in_mig_mode(device),
            )

    def usage(self, uuid: str) -> Usage:
        with _device(uuid) as device:
            clients = _memory(pynvml.nvmlDeviceGetMPSComputeRunningProcesses(device))
            compute = _memory(pynvml.nvmlDeviceGetComputeRunningProcesses(device))
        return Usage(clients, {pid: mib for pid, mib in compute.items() if pid not in clients})


@contextlib.contextmanager
def _device(which: int | str) -> Iterator[Any]:
    device = None
    try:
        if isinstance(which, int):
            device = pynvml.nvmlDeviceGetHandleByIndex(which)
        else:
            device = pynvml.nvmlDeviceGetHandleByUUID(which)
        yield device
    except pynvml.NVMLError as error:
        unknown = (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_INVALID_ARGUMENT)
        if device is None and error.value in unknown:
            raise UsageError(f"there is no GPU {which}. `nvidia-smi -L` lists them.") from error
        raise AgentError(f"NVML cannot read GPU {which}: {error}. Check `nvidia-smi`.") from error


def _driver_version() -> str | None:
    try:
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return None


def _in_mig_mode(device: Any) -> bool:
    try:
        return bool(pynvml.nvmlDeviceGetMigMode(device)[0] == pynvml.NVML_DEVICE_MIG_ENABLE)
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND):
            return False
        raise


def _memory(processes: list[Any]) -> dict[int, int | None]:
    return {p.pid: None if p.usedGpuMemory is None else p.usedGpuMemory // MIB for p in processes}
