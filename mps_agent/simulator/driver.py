"""Plays NVML, with Tesla T4s whose processes are files under the root."""

import contextlib
import os
import sys
from pathlib import Path

import msgspec
from msgspec import Struct

from mps_agent.linux.procfs import Identity
from mps_agent.model.errors import AgentError
from mps_agent.model.gpu import Gpu, Usage
from mps_agent.mps.programs import Programs
from mps_agent.nvml.api import NoSuchGpu, Unsupported

HERE = Path(__file__).parent
PROGRAMS = Programs(
    (sys.executable, "-I", "-S", str(HERE / "control.py")), str(HERE), HERE / "cuda.py"
)


class Allocation(Struct, frozen=True):
    """A simulated process writes this file to say what it holds."""

    process: Identity
    memory_mib: int
    through_mps: bool


def table(root: Path, uuid: str) -> Path:
    return root / ".simulated" / uuid


def _read_table(directory: Path) -> Usage:
    usage = Usage()
    with contextlib.suppress(FileNotFoundError):
        for name in filter(str.isdigit, os.listdir(directory)):
            with contextlib.suppress(FileNotFoundError, ValueError):
                held = msgspec.json.decode((directory / name).read_bytes(), type=Allocation)
                if held.process.is_running():
                    kind = usage.mps_clients if held.through_mps else usage.others
                    kind[held.process.pid] = held.memory_mib
                else:
                    (directory / name).unlink()
    return usage


class SimulatedGpus:
    """`Gpus` without a driver."""

    def __init__(self, root: Path, number: int) -> None:
        self._root = root
        self._gpus = [
            Gpu(
                i,
                f"GPU-51301a7e-0000-0000-0000-{i:012x}",
                "Simulated T4",
                15360,
                None,
                (7, 5),
                simulated=True,
                sms=40,
            )
            for i in range(number)
        ]
        self._modes: dict[str, int] = {}

    def count(self) -> int:
        return len(self._gpus)

    def uuid(self, index: int) -> str:
        return self.describe(index).uuid

    def xids(self, uuid: str) -> list[int]:
        return []

    def asks_for_recovery(self, uuid: str) -> bool:
        return False

    def shows_damage(self, uuid: str) -> bool:
        return False

    def describe(self, which: int | str) -> Gpu:
        for gpu in self._gpus:
            if which in (gpu.index, gpu.uuid):
                return gpu
        raise NoSuchGpu(f"there is no simulated GPU {which}", "Add more with --simulated-gpus.")

    def usage(self, uuid: str) -> Usage:
        try:
            return _read_table(table(self._root, uuid))
        except OSError as error:  # A shortage in the agent must not look like an idle GPU.
            raise AgentError(f"the simulated NVML fails: {error.strerror}") from error

    def compute_mode(self, uuid: str) -> int:
        return self._modes.get(uuid, 0)

    def set_compute_mode(self, uuid: str, mode: int) -> None:
        self._modes[uuid] = mode

    def cap_cgroup(self, uuid: str, cgroup: str, mib: int) -> int:
        raise Unsupported("the simulated driver has no cgroup limits.")

    def release(self, uuid: str) -> None:
        """There is no handle to close."""
