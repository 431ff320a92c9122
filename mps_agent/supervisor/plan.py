"""This module works out which of a machine's GPUs are supervised, and how."""

from collections.abc import Callable, Sequence

from mps_agent.linux.logs import log
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.gpu import Gpu
from mps_agent.nvml.discovery import Inventory, discover
from mps_agent.rundir.binding import read_bindings
from mps_agent.rundir.lock import check_location
from mps_agent.settings import MachineSettings
from mps_agent.supervisor.desired import Desired
from mps_agent.supervisor.manager import Backend
from mps_agent.supervisor.numbering import is_in_its_place, recorded_numbers, renumber

Describe = Callable[[Sequence[Gpu]], list[Desired]]


class Plan:
    """A plan says what is desired of each GPU. One that answers NVML late joins when it does."""

    def __init__(self, inventory: Inventory, settings: MachineSettings, describe: Describe) -> None:
        self._inventory = inventory
        self._settings = settings
        self._describe = describe
        self._logged: set[str] = set()
        self.found = inventory.usable  # under NVML's own indexes
        self._desired = self._work_out()

    def desired(self) -> list[Desired]:
        problems = self._inventory.problems
        if self.found != self._inventory.usable:
            self.found = self._inventory.usable
            try:
                self._desired = self._work_out()
            except AgentError as error:
                problems.append(error)
        for problem in sorted(map(str, problems)):
            self._warn_once(f"skipping a GPU: {problem}")
        return self._desired

    def _work_out(self) -> list[Desired]:
        bindings = read_bindings(self._settings.root, self._settings.simulate)
        gpus = renumber(self.found, bindings, self._inventory.total)
        indexes = {gpu.uuid: gpu.index for gpu in self.found}
        for gpu in gpus:
            if gpu.index != indexes[gpu.uuid]:
                self._warn_once(
                    f"NVML lists {gpu.uuid} as GPU {indexes[gpu.uuid]}, but here it is GPU "
                    f"{gpu.index}, so that each group in {self._settings.root} keeps its GPU"
                )
        return self._describe(gpus)

    def _warn_once(self, message: str) -> None:
        if message not in self._logged:
            self._logged.add(message)
            log.warning("%s", message)


async def make_plan(
    settings: MachineSettings, backend: Backend, describe: Describe, known: Sequence[Gpu] = ()
) -> Plan:
    """Find the GPUs, and raise if the settings cannot be followed on this machine."""
    named = await _by_number(settings, backend, known)
    inventory = await discover(backend.gpus, named, known)
    if not inventory.total:
        raise AgentError(
            "NVML shows no GPU. Check `nvidia-smi -L`; in a container, NVIDIA_VISIBLE_DEVICES."
        )
    # A GPU that has a group and is gone must not keep the others from their agent.
    lost = [
        lookup.exception()
        for name, lookup in inventory.lookups.items()
        if name not in settings.gpus and lookup.done()
    ]
    fatal = [problem for problem in inventory.problems if settings.gpus and problem not in lost]
    for problem in fatal:
        if isinstance(problem, UsageError):
            raise problem
    if fatal or not inventory.usable:
        raise AgentError(" ".join(sorted(map(str, inventory.problems))))
    plan = Plan(inventory, settings, describe)
    backend.find_programs()
    for desired in plan.desired():
        check_location(desired.paths)
    return plan


async def _by_number(
    settings: MachineSettings, backend: Backend, known: Sequence[Gpu]
) -> list[int | str]:
    """Return the chosen GPUs, with a UUID in place of each number that NVML now uses otherwise."""
    if not settings.gpus:
        return []
    bindings = read_bindings(settings.root, settings.simulate)
    numbers = recorded_numbers(bindings)
    uuids = {number: uuid for uuid, number in numbers.items() if number in settings.gpus}
    if uuids:
        inventory = await discover(backend.gpus, list(uuids), known)
        for gpu in inventory.gpus:
            if is_in_its_place(gpu, bindings):
                uuids.pop(gpu.index, None)
    return [uuids.get(each, each) if isinstance(each, int) else each for each in settings.gpus]


def as_configured(
    gpu: Gpu, source: str, settings: MachineSettings, name: str | None = None
) -> Desired:
    """Return what the settings ask of one GPU. Its group is gpuN, unless it is given a name."""
    try:
        limits = settings.limits_on(gpu)
    except UsageError as error:
        raise UsageError(f"{gpu}: {error}") from None
    return Desired(name or f"gpu{gpu.index}", gpu, source, settings, limits)
