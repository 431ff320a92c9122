"""This module works out which of a machine's GPUs are supervised, and how."""

from collections.abc import Callable, Sequence

from mps_agent.linux.logs import log
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.gpu import Gpu
from mps_agent.nvml.discovery import Inventory, discover
from mps_agent.rundir.lock import check_location
from mps_agent.settings import MachineSettings
from mps_agent.supervisor.desired import Desired
from mps_agent.supervisor.manager import Backend

Describe = Callable[[Sequence[Gpu]], list[Desired]]


class Plan:
    """A plan says what is desired of each GPU. One that answers NVML late joins when it does."""

    def __init__(self, inventory: Inventory, describe: Describe) -> None:
        self._inventory, self._describe = inventory, describe
        self._gpus = inventory.usable
        self._desired = describe(self._gpus)
        self._logged: set[str] = set()

    def desired(self) -> list[Desired]:
        problems = self._inventory.problems
        if self._gpus != self._inventory.usable:
            self._gpus = self._inventory.usable
            try:
                self._desired = self._describe(self._gpus)
            except AgentError as error:
                problems.append(error)
        for problem in sorted(set(map(str, problems)) - self._logged):
            self._logged.add(problem)
            log.warning("skipping a GPU: %s", problem)
        return self._desired


async def make_plan(
    settings: MachineSettings, backend: Backend, describe: Describe, known: Sequence[Gpu] = ()
) -> Plan:
    """Find the GPUs, and raise if the settings cannot be followed on this machine."""
    inventory = await discover(backend.gpus, settings.gpus, known)
    problems = inventory.problems
    if not inventory.total:
        raise AgentError(
            "NVML shows no GPU. Check `nvidia-smi -L`; in a container, NVIDIA_VISIBLE_DEVICES."
        )
    for problem in problems:
        if settings.gpus and isinstance(problem, UsageError):
            raise problem
    if not inventory.usable or (settings.gpus and problems):
        raise AgentError(" ".join(sorted(map(str, problems))))
    plan = Plan(inventory, describe)
    backend.find_programs()
    for desired in describe(inventory.usable):
        check_location(desired.paths)
    return plan


def as_configured(
    gpu: Gpu, source: str, settings: MachineSettings, name: str | None = None
) -> Desired:
    """Return what the settings ask of one GPU. Its group is gpuN, unless it is given a name."""
    try:
        limits = settings.limits_on(gpu)
    except UsageError as error:
        raise UsageError(f"{gpu}: {error}") from None
    return Desired(name or f"gpu{gpu.index}", gpu, source, settings, limits)
