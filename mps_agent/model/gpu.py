"""What the agent knows about a GPU, and what it asks of a driver."""

from typing import Protocol

from msgspec import Struct

from mps_agent.model.errors import AgentError
from mps_agent.model.status import driver_major

EXCLUSIVE_PROCESS = 3  # NVML's number for that compute mode


class Gpu(Struct, frozen=True):
    index: int
    uuid: str
    name: str
    memory_mib: int
    driver_version: str | None
    compute_capability: tuple[int, int]
    mig: bool = False

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.name})"

    @property
    def driver_major(self) -> int | None:
        return driver_major(self.driver_version)

    @property
    def blocker(self) -> str | None:
        """Why MPS cannot enforce limits on this GPU."""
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


class Usage(Struct, frozen=True):
    """A GPU's processes: host pid to MiB, or to None where the driver does not know."""

    mps_clients: dict[int, int | None] = {}
    others: dict[int, int | None] = {}  # MPS servers among them
    sm_percent: dict[int, int] = {}


class Unsupported(AgentError):
    """This driver lacks the call, so asking again is pointless."""


class Gpus(Protocol):
    """Any of these calls can hang with the driver, so each runs in a thread of its own.

    They raise only AgentError.
    """

    def count(self) -> int: ...

    def describe(self, which: int | str) -> Gpu:
        """By index or UUID."""

    def usage(self, uuid: str) -> Usage: ...

    def compute_mode(self, uuid: str) -> int: ...

    def set_compute_mode(self, uuid: str, mode: int) -> None: ...

    def cap_cgroup(self, uuid: str, cgroup: str, mib: int) -> int:
        """Set the driver's hard limit on a cgroup's total, and return what reads back."""

    def let_go(self, uuid: str) -> None:
        """Close our handle on a GPU, until the next call about it."""
