"""What the agent asks of NVML, whether real or simulated."""

from typing import Protocol

from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.gpu import Gpu, Usage

EXCLUSIVE_PROCESS = 3  # NVML's number for that compute mode


class Unsupported(AgentError):
    """This driver lacks the call, so asking again is pointless."""


class GpuLost(AgentError):
    """The GPU has left the bus, or needs a reset."""


class NoSuchGpu(UsageError):
    @classmethod
    def called(cls, name: int | str) -> "NoSuchGpu":
        return cls(f"there is no GPU {name}", "`nvidia-smi -L` lists them.")


class Gpus(Protocol):
    """Any of these calls can hang with the driver, so each runs in a thread of its own.

    They raise only AgentError.
    """

    def count(self) -> int: ...

    def uuid(self, index: int) -> str: ...

    def describe(self, which: int | str) -> Gpu:
        """Read a GPU by its index or UUID."""

    def usage(self, uuid: str) -> Usage: ...

    def xids(self, uuid: str) -> list[int]:
        """Return the Xid errors that the driver has reported for a GPU since the last call."""

    def asks_for_recovery(self, uuid: str) -> bool:
        """Say whether the driver names an action that the card needs, such as a reset."""

    def shows_damage(self, uuid: str) -> bool:
        """Say whether the card counts uncorrected memory errors, which a reset clears."""

    def compute_mode(self, uuid: str) -> int: ...

    def set_compute_mode(self, uuid: str, mode: int) -> None: ...

    def cap_cgroup(self, uuid: str, cgroup: str, mib: int) -> int:
        """Set the driver's hard limit on a cgroup's total, and return what reads back."""

    def release(self, uuid: str) -> None:
        """Close our handle on a GPU, until the next call about it."""
