"""This module applies `--device-list-strategy` to one GPU, by what this node has."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from mps_agent.inject import gpu_access
from mps_agent.inject.edits import GpuAccess
from mps_agent.linux.shortage import raise_if_shortage
from mps_agent.model.errors import AgentError
from mps_agent.model.gpu import Gpu
from mps_agent.settings import NodeAgentSettings

RUNTIME_KIND = "runtime.nvidia.com/gpu"
MAX_SPEC_BYTES = 8 << 20
_NEEDED_NODES = ("/dev/nvidiactl", "/dev/nvidia-uvm")
_OPTIONAL_NODES = ("/dev/nvidia-uvm-tools", "/dev/nvidia-modeset")


class _Device(msgspec.Struct):
    name: str | int = ""


class _Spec(msgspec.Struct):
    kind: str = ""
    devices: list[_Device] = []


class DeviceList:
    """The device list says how a container gets a GPU. It looks afresh, as specs come and go."""

    def __init__(self, settings: NodeAgentSettings) -> None:
        self._settings = settings
        self._specs: dict[Path, tuple[object, set[str]]] = {}  # each file's version, and its names

    def strategy(self, gpu: Gpu) -> str:
        """Return the strategy for this GPU, which is never `auto`."""
        if self._settings.device_list_strategy != "auto":
            return self._settings.device_list_strategy
        return "cdi" if self._has_spec(gpu) else "envvar"

    def access(self, gpu: Gpu) -> GpuAccess:
        settings = self._settings
        match self.strategy(gpu):
            case "cdi":
                return gpu_access.by_cdi(settings.cdi_kind, gpu.uuid)
            case "runtime-cdi":
                return gpu_access.by_variable(f"{RUNTIME_KIND}={gpu.uuid}")
            case "volume-mounts":
                return gpu_access.by_volume_mounts(gpu.uuid)
            case "device-nodes":
                nodes = [*_needed_nodes(gpu), *filter(os.path.exists, _OPTIONAL_NODES)]
                return gpu_access.by_device_nodes(nodes, str(settings.driver_dir))
        return gpu_access.by_variable(gpu.uuid)

    def check(self, gpu: Gpu) -> None:
        """Refuse, with the cure, where a container could not get this GPU."""
        strategy = self._settings.device_list_strategy
        if strategy == "cdi" and not self._has_spec(gpu):
            raise AgentError(
                f"no CDI spec on this node has the device {self._settings.cdi_kind}={gpu.uuid}. "
                "Run `nvidia-ctk cdi generate`, or change --cdi-kind or --device-list-strategy."
            )
        if strategy == "device-nodes" and gpu.minor is None:
            raise AgentError(
                f"NVML does not say which device node {gpu} has. Change --device-list-strategy."
            )

    def _has_spec(self, gpu: Gpu) -> bool:
        files = list(_spec_files(self._settings.cdi_dirs))
        self._specs = {path: self._specs[path] for path in files if path in self._specs}
        return any(f"{self._settings.cdi_kind}={gpu.uuid}" in self._names(path) for path in files)

    def _names(self, path: Path) -> set[str]:
        """Return a spec's devices. A file that the runtime could not read has none."""
        try:
            found = path.stat()
            version = found.st_ino, found.st_mtime_ns, found.st_size
            if self._specs.get(path, (None,))[0] != version:
                fits = path.is_file() and found.st_size <= MAX_SPEC_BYTES
                self._specs[path] = version, _device_names(path.read_bytes()) if fits else set()
        except OSError as error:
            raise_if_shortage(error)
            return set()
        return self._specs[path][1]


def _needed_nodes(gpu: Gpu) -> list[str]:
    return [f"/dev/nvidia{gpu.minor}", *_NEEDED_NODES]


def _spec_files(directories: Sequence[Path]) -> Iterator[Path]:
    for directory in directories:
        for path in directory.glob("*"):
            if re.search(r"\.(json|yaml)$", path.name) and not path.name.startswith("mps-agent"):
                yield path


def _device_names(data: bytes) -> set[str]:
    import yaml  # the Kubernetes client has loaded it already

    document: Any = None
    with contextlib.suppress(yaml.YAMLError, ValueError, RecursionError):
        if data.lstrip().startswith(b"{"):
            document = msgspec.json.decode(data)
        else:
            document = yaml.load(data, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        spec = msgspec.convert(document, _Spec)
        return {f"{spec.kind}={device.name}" for device in spec.devices}
    return set()
