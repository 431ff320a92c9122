"""Describes a GPU, and the processes on it."""

from collections.abc import Collection
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from mps_agent.model.codes import Code, Reason
from mps_agent.model.errors import UsageError
from mps_agent.model.limits import PRIORITIES, Limits
from mps_agent.model.status import AccessStatus, GpuStatus, driver_major

MIN_SMS = 2  # with a share that is worth less, CUDA reports all devices as busy


def least_threads(sms: int | None) -> int:
    """Return the smallest thread percentage that CUDA works with."""
    return min(100, -(-100 * MIN_SMS // sms)) if sms else 1


def too_few_sms(threads: int | None, sms: int | None) -> UsageError | None:
    """Say why CUDA will fail under this thread percentage, or return None if it should work."""
    if not (threads and sms and threads < least_threads(sms)):
        return None
    return UsageError(
        f"{threads}% of this GPU's {sms} SMs is less than {MIN_SMS} SMs, so CUDA will probably "
        "report it as busy",
        f"Give at least {least_threads(sms)}%.",
    )


def no_memory_limits(driver_version: str | None) -> Reason:
    return Code.NO_MEMORY_LIMITS.reason(driver_version or "of unknown version")


class MigInstance(Struct, frozen=True):
    """Where a MIG instance is: on which card, and under which of the driver's ids."""

    card_uuid: str
    gpu_instance: int
    compute_instance: int = 0

    def __str__(self) -> str:
        return f"{self.gpu_instance}" + (
            f".{self.compute_instance}" if self.compute_instance else ""
        )


def is_mig_uuid(name: int | str) -> bool:
    return str(name).startswith("MIG-")


class Gpu(Struct, frozen=True):
    """What NVML says of a GPU. A MIG instance is one too, with its card's index."""

    index: int
    uuid: str
    name: str
    memory_mib: int
    driver_version: str | None
    compute_capability: tuple[int, int] | None
    mig: bool = False
    simulated: bool = False
    minor: int | None = None  # the N of /dev/nvidiaN
    reserved_mib: int | None = None  # what the driver and the firmware keep for themselves
    physical_mib: int | None = None  # NVML's own figure, where a setting has changed `memory_mib`
    headroom_mib: int = 0  # by which `memory_mib` is less than the GPU's total
    has_own_memory: bool = True  # otherwise it uses the system's
    sms: int | None = None
    numa_nodes: tuple[int, ...] = ()  # those nearest to it
    instances: tuple["Gpu", ...] = ()  # of a card in MIG mode
    instance: MigInstance | None = None  # set if this is one of them

    def __str__(self) -> str:
        part = f"MIG instance {self.instance} of " if self.instance else ""
        return f"{part}GPU {self.index} ({self.name})"

    @property
    def card_uuid(self) -> str:
        return self.instance.card_uuid if self.instance else self.uuid

    @property
    def default_group(self) -> str:
        return f"gpu{self.index}" + (f"-mig{self.instance}" if self.instance else "")

    def numbered_instances(self) -> list["Gpu"]:
        """Return the card's MIG instances, each with the card's number."""
        return [replace(each, index=self.index) for each in self.instances]

    def status(self, access: AccessStatus | None = None) -> GpuStatus:
        return GpuStatus(
            uuid=self.uuid,
            name=self.name,
            memory_mib=self.memory_mib,
            driver_version=self.driver_version,
            usable_mib=self.usable_mib,
            headroom_mib=self.headroom_mib,
            sms=self.sms,
            minor=self.minor,
            access=access,
            card_uuid=self.instance.card_uuid if self.instance else None,
        )

    def as_found(self) -> "Gpu":
        """Return the GPU as NVML described it, before any setting."""
        memory = self.physical_mib or self.whole_mib
        return replace(self, memory_mib=memory, physical_mib=None, headroom_mib=0)

    @property
    def whole_mib(self) -> int:
        """All that a client without a limit can take, whatever the settings are."""
        return max(self.physical_mib or 0, self.memory_mib + self.headroom_mib)

    @property
    def usable_mib(self) -> int | None:
        total = self.memory_mib + self.headroom_mib
        return None if self.reserved_mib is None else max(0, total - self.reserved_mib)

    @property
    def driver_major(self) -> int | None:
        return driver_major(self.driver_version)

    @property
    def blocker(self) -> UsageError | None:
        """Why MPS cannot enforce limits on this GPU, or None if it can."""
        if self.compute_capability and self.compute_capability < (7, 0):
            major, minor = self.compute_capability
            return UsageError(
                f"{self} has compute capability {major}.{minor}, and MPS limits need Volta's 7.0",
                "Use a Volta or newer GPU.",
            )
        if self.mig:
            return UsageError(
                f"{self} is in MIG mode, so only its instances can run CUDA",
                "To share them, turn on the setting `mig`, which KAI mode lacks. To turn MIG off, "
                f"run `nvidia-smi -i {self.index} -mig 0`.",
            )
        return None


class GroupSettings(Struct, frozen=True):
    """The settings, beside the limits, by which one GPU is supervised."""

    client_priority: str = "normal"
    start_server: bool = True
    multi_user: bool = True
    compute_mode: str = "keep"
    wedge_recovery: bool = True


class Setup(Struct, frozen=True):
    """All that the next agent needs to carry on without NVML or a config file."""

    gpu: Gpu
    limits: Limits
    settings: GroupSettings

    def __post_init__(self) -> None:
        memory, threads = self.limits.memory_mib, self.limits.thread_percentage
        if not (
            0 < self.gpu.memory_mib <= self.gpu.whole_mib < 1 << 30
            and (memory is None or 0 < memory <= self.gpu.whole_mib)
            and (threads is None or 0 < threads <= 100)
            and self.settings.client_priority in PRIORITIES
        ):
            raise ValueError("a size, a limit or the priority is out of range")


class Binding(Struct, frozen=True, kw_only=True):
    """`gpu.json`, which says what GPU a group's directory is for."""

    version: int = 1
    uuid: str
    index: Annotated[int, Meta(ge=0, lt=10_000)] | None = None  # its number, where that counts
    simulated: bool = False
    owner: str | None = None  # which of the agents that share the root supervises it
    setup: Setup | None = None

    def __post_init__(self) -> None:
        if self.setup and self.setup.gpu.uuid != self.uuid:
            raise ValueError("the setup is another GPU's")


class Usage(Struct, frozen=True):
    """Maps the host pid of each process on a GPU to its MiB, or to None if unknown."""

    mps_clients: dict[int, int | None] = {}
    others: dict[int, int | None] = {}  # MPS servers among them
    sm_percent: dict[int, int] = {}
    graphics: dict[int, int | None] = {}  # those that use only Vulkan or OpenGL

    @property
    def held_mib(self) -> int | None:
        """What all processes hold together, or None if NVML does not know that of each."""
        each = (self.graphics | self.others | self.mps_clients).values()
        return None if None in each else sum(filter(None, each))

    def without(self, pids: Collection[int]) -> "Usage":
        clients = {pid: mib for pid, mib in self.mps_clients.items() if pid not in pids}
        others = {pid: mib for pid, mib in self.others.items() if pid not in pids}
        return replace(self, mps_clients=clients, others=others)
