"""Gives containers their GPU by `--device-list-strategy`, and the agent its MIG instances."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import msgspec

from mps_agent import inject
from mps_agent.inject import GpuAccess
from mps_agent.k8s.api import Api, ApiError
from mps_agent.k8s.pod import Metadata
from mps_agent.linux import gpu_nodes
from mps_agent.linux.gpu_nodes import closed_mig_nodes
from mps_agent.model.errors import AgentError, raise_if_shortage
from mps_agent.model.gpu import Gpu
from mps_agent.model.settings import NodeAgentSettings
from mps_agent.model.status import AccessStatus
from mps_agent.model.text import listing
from mps_agent.service.logs import FailureLog, log

RUNTIME_KIND = "runtime.nvidia.com/gpu"
MAX_SPEC_BYTES = 8 << 20
_OPERATOR_DEVICE = "management.nvidia.com/gpu=all"
_OPTIONAL_NODES = ("/dev/nvidia-uvm-tools", "/dev/nvidia-modeset")
_GENERATE = "Run `nvidia-ctk cdi generate`"

Devices = dict[str, set[str]]  # each CDI device, with the driver versions that its spec mounts


class _CdiDevice(msgspec.Struct):
    name: str | int = ""


class _CdiSpec(msgspec.Struct, rename="camel"):
    cdi_version: Annotated[str, msgspec.Meta(pattern=r"^v?[01]\.[0-9]+\.[0-9]+$")]
    kind: str = ""
    devices: list[_CdiDevice] = []


class DeviceList:
    """The device list says how a container gets a GPU. It looks afresh, as specs come and go."""

    def __init__(self, settings: NodeAgentSettings, runtime_reads_cdi: bool) -> None:
        self._runtime_reads_cdi = runtime_reads_cdi
        self._settings = settings
        self._specs: dict[Path, tuple[object, Devices]] = {}  # each with its file's version

    def status(self, gpu: Gpu) -> AccessStatus:
        """Return the strategy for this GPU, which is never `auto`, and what speaks against it."""
        strategy = self._settings.device_list_strategy
        if strategy == "auto":
            strategy = "envvar" if self._cdi_problem(gpu) else "cdi"
        if strategy in ("cdi", "device-nodes"):
            if problem := self._cdi_problem(gpu) if strategy == "cdi" else _nodes_problem(gpu):
                return AccessStatus(strategy, problem=problem.cause, cure=problem.cure)
        elif warning := self._runtime_warning(strategy):
            return AccessStatus(strategy, warning=warning.cause, cure=warning.cure)
        return AccessStatus(strategy)

    def access(self, *gpus: Gpu) -> GpuAccess:
        """Return what gives one container all of these GPUs."""
        settings = self._settings
        uuids = [gpu.uuid for gpu in gpus]
        strategies = {self.status(gpu).strategy for gpu in gpus}
        match max(strategies):  # only `auto` can differ by GPU, and then envvar serves all
            case "cdi":
                unsure = settings.device_list_strategy == "auto"
                fallback = unsure and not self._runtime_reads_cdi
                return inject.by_cdi(settings.cdi_kind, uuids, fallback)
            case "runtime-cdi":
                return inject.by_variable([f"{RUNTIME_KIND}={uuid}" for uuid in uuids])
            case "volume-mounts":
                return inject.by_volume_mounts(uuids)
            case "device-nodes":
                needed = dict.fromkeys(node for gpu in gpus for node in _needed_nodes(gpu))
                nodes = [*needed, *filter(os.path.exists, _OPTIONAL_NODES)]
                return inject.by_device_nodes(nodes, str(settings.driver_dir))
        return inject.by_variable(uuids)

    def _cdi_problem(self, gpu: Gpu) -> AgentError | None:
        name = f"{self._settings.cdi_kind}={gpu.uuid}"
        drivers = self._cdi_devices().get(name)
        if drivers is None:
            return AgentError(
                f"no CDI spec in {listing(self._settings.cdi_dirs)} that the runtime would accept "
                f"has the device {name}",
                f"{_GENERATE} and keep only that spec, or change --cdi-kind or "
                "--device-list-strategy.",
            )
        if drivers and gpu.driver_version and gpu.driver_version not in drivers:
            return AgentError(
                f"the CDI spec of {name} is for driver {listing(sorted(drivers))}, and the node "
                f"has {gpu.driver_version}",
                f"{_GENERATE} again.",
            )
        return None

    def _runtime_warning(self, strategy: str) -> AgentError | None:
        """Look for signs that NVIDIA's runtime will not serve. Its settings cannot be read."""
        if strategy == "envvar" and _OPERATOR_DEVICE in self._cdi_devices():
            return AgentError(
                "the GPU Operator uses CDI on this node, where from 25.10 a bare UUID gives a "
                "container no GPU",
                "Set --device-list-strategy to runtime-cdi.",
            )
        if os.path.ismount(inject.DRIVER_MOUNT) and not os.path.exists("/usr/bin/nvidia-smi"):
            return AgentError(
                f"{strategy} needs NVIDIA's runtime, which has not set up the agent's own "
                "container",
                "If the node lacks it, set --device-list-strategy to device-nodes.",
            )
        return None

    def _cdi_devices(self) -> Devices:
        """Return the node's CDI devices.

        As in the runtime, a later directory wins, and two specs in one directory cancel out.
        """
        by_directory = [_specs_in(directory) for directory in self._settings.cdi_dirs]
        present = {path for paths in by_directory for path in paths}
        self._specs = {path: spec for path, spec in self._specs.items() if path in present}
        devices: Devices = {}
        for paths in by_directory:
            found = [device for path in paths for device in self._read(path).items()]
            copies = Counter(name for name, _ in found)
            devices = {k: v for k, v in (devices | dict(found)).items() if copies[k] < 2}
        return devices

    def _read(self, path: Path) -> Devices:
        """Return a spec's devices. A file that the runtime could not read has none."""
        try:
            found = path.stat()
            version = found.st_ino, found.st_mtime_ns, found.st_size
            if self._specs.get(path, (None,))[0] != version:
                fits = path.is_file() and found.st_size <= MAX_SPEC_BYTES
                self._specs[path] = version, _parse(path.read_text()) if fits else {}
        except UnicodeError:
            return {}
        except OSError as error:
            raise_if_shortage(error)
            return {}
        return self._specs[path][1]


def _specs_in(directory: Path) -> list[Path]:
    """List a directory's specs, without our own, of which there is one for each claim."""
    try:
        names = [name for name in os.listdir(directory) if not name.startswith("mps-agent")]
    except OSError as error:
        raise_if_shortage(error)
        return []
    return [directory / name for name in sorted(names) if name.endswith((".json", ".yaml"))]


def _needed_nodes(gpu: Gpu) -> list[str]:
    own = [] if gpu.minor is None else [gpu_nodes.node(gpu.minor)]
    return [*own, *_mig_nodes(gpu), "/dev/nvidiactl", "/dev/nvidia-uvm"]


def _mig_nodes(gpu: Gpu) -> list[str]:
    with contextlib.suppress(FileNotFoundError, PermissionError):
        if (at := gpu.instance) and gpu.minor is not None:
            return gpu_nodes.mig_nodes(gpu.minor, at.gpu_instance, at.compute_instance)
    return []


def _nodes_problem(gpu: Gpu) -> AgentError | None:
    if gpu.minor is None or (gpu.instance and not _mig_nodes(gpu)):
        return AgentError(
            f"the driver does not say which device nodes {gpu} has",
            "Change --device-list-strategy.",
        )
    if missing := [node for node in _needed_nodes(gpu) if not os.path.exists(node)]:
        return AgentError(
            f"the agent's container lacks {listing(missing)}",
            "Set the chart's value `privileged`, "
            "or run `nvidia-modprobe -u -c 0` on the node, and then replace the agent's pod.",
        )
    return None


def _parse(text: str) -> Devices:
    try:
        spec = msgspec.yaml.decode(text, type=_CdiSpec)  # JSON is YAML too
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return {}
    drivers = set(re.findall(r"/libcuda\.so\.(\d+(?:\.\d+)+)", text))
    return {f"{spec.kind}={device.name}": drivers for device in spec.devices}


LOOK_INTERVAL = 5.0


class MigAccess:
    """Has the agent's pod replaced when a MIG instance appears that it cannot open.

    From container toolkit 1.18, a container gets only the instances that existed when it was made.
    The next pod gets the new ones too, and takes over as in a rolling upgrade, unseen by clients.
    """

    def __init__(self, api: Api, own_pod: Callable[[], Metadata | None]) -> None:
        self._api = api
        self._own_pod = own_pod
        self._at_start: set[str] | None = None  # the next pod could not open these either
        self._last: set[str] = set()
        self._failure_log = FailureLog(log, "replacing this pod for a new MIG instance")

    async def look(self) -> None:
        with contextlib.suppress(OSError):  # the layout is changing
            closed, last = closed_mig_nodes(), self._last
            self._last = closed
            if self._at_start is None:
                self._at_start = closed
            elif closed == last and closed - self._at_start:
                await self._replace_pod()

    async def _replace_pod(self) -> None:
        if (pod := self._own_pod()) and pod.deletion_grace_period_seconds is None:
            try:
                await self._api.evict(pod)
                log.info("making way for a new pod, which can open the new MIG instances")
            except ApiError as error:
                self._failure_log.failed(f"{error} Delete the pod, which ends no client.")
