"""This module describes a GPU, and the processes on it."""

from typing import Annotated

from msgspec import Meta, Struct

from mps_agent.model.status import GpuStatus, driver_major


class Gpu(Struct, frozen=True):
    """This is what NVML says of a GPU when it is found."""

    index: int
    uuid: str
    name: str
    memory_mib: int
    driver_version: str | None
    compute_capability: tuple[int, int]
    mig: bool = False
    simulated: bool = False
    minor: int | None = None  # the N of /dev/nvidiaN

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.name})"

    def status(self) -> GpuStatus:
        return GpuStatus(
            self.uuid, self.name, self.memory_mib, self.driver_version, minor=self.minor
        )

    @property
    def driver_major(self) -> int | None:
        return driver_major(self.driver_version)

    @property
    def blocker(self) -> str | None:
        """Why MPS cannot enforce limits on this GPU, or None if it can."""
        if self.compute_capability < (7, 0):
            major, minor = self.compute_capability
            return (
                f"{self} has compute capability {major}.{minor}, and MPS limits need 7.0. "
                "Use a Volta or newer GPU."
            )
        if self.mig:
            return (
                f"{self} is in MIG mode, which mps-agent does not support. "
                f"Use another GPU, or turn MIG off with `nvidia-smi -i {self.index} -mig 0`."
            )
        return None


class Binding(Struct, frozen=True, kw_only=True):
    """This is `gpu.json`, which says what GPU a group's directory is for."""

    version: int = 1
    uuid: str
    index: Annotated[int, Meta(ge=0, lt=10_000)] | None = None  # its number, where that counts
    simulated: bool = False


class Usage(Struct, frozen=True):
    """This maps the host pid of each process on a GPU to its MiB, or to None if unknown."""

    mps_clients: dict[int, int | None] = {}
    others: dict[int, int | None] = {}  # MPS servers among them
    sm_percent: dict[int, int] = {}
