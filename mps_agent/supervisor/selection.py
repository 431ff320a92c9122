"""Works out which of a machine's GPUs are wanted, and keeps that current."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection, Sequence

from msgspec import Struct

from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.gpu import Gpu, is_mig_uuid
from mps_agent.model.parsing import could_be_a_gpu
from mps_agent.model.settings import MachineSettings
from mps_agent.nvml.api import NoSuchGpu
from mps_agent.nvml.inventory import Inventory
from mps_agent.rundir.lock import check_location
from mps_agent.rundir.status import recorded_numbers
from mps_agent.service.logs import log
from mps_agent.supervisor.desired import Desired
from mps_agent.supervisor.manager import GroupManager, Wanted
from mps_agent.supervisor.root import Backend, Root, Scope

CONVERGE_INTERVAL = 1.0
LOOK_INTERVAL = 5.0


class Selection(Struct, frozen=True):
    """A source's configuration: which GPUs it wants, and as what groups."""

    settings: MachineSettings
    describe: Callable[[Sequence[Gpu]], list[Desired]]
    mentioned: Collection[int | str] = ()  # the GPUs that have settings of their own


class MachineGroups:
    """Gives each selected GPU a group. One that comes or answers late joins then."""

    def __init__(
        self,
        source: str,
        flags: MachineSettings,
        backend: Backend,
        config: str = "",
        adjust: Callable[[Desired], Desired] = lambda desired: desired,
    ) -> None:
        owner = " ".join([source, config, *map(str, flags.gpus)]).strip()
        scope = Scope(
            flags.root, source, owner, flags.simulate, lambda b: flags.selects(b.uuid, b.index)
        )
        self.manager = GroupManager(Root(scope, backend, adjust))
        self.selection: Selection | None = None  # the one in force
        self.wanted = Wanted()
        self._flags = flags
        self._backend = backend
        self._inventory = Inventory(backend.gpus)
        self._considered: dict[str, Gpu] = {}  # the inventory, as `wanted` knows it
        self._skipped: tuple[str, ...] = ()
        self._turn = asyncio.Lock()
        self._logged: set[str] = set()

    async def check(self, selection: Selection) -> Wanted:
        """Find the GPUs, and raise if the selection cannot be followed on this machine."""
        inventory = self._inventory
        names = await self._look(selection)
        if not inventory.total:
            raise AgentError(
                "NVML shows no GPU",
                "Check `nvidia-smi -L`; in a container, NVIDIA_VISIBLE_DEVICES.",
            )
        # A GPU that is missing or sick must not keep the others from their agent.
        gpus, failures = inventory.answers(names)
        there = {name for gpu in inventory.found.values() for name in (gpu.index, gpu.uuid)}
        for name in (*selection.settings.gpus, *selection.mentioned):
            if name not in there and not could_be_a_gpu(name):
                raise NoSuchGpu.called(name)
        unsuitable = _blockers(gpus, selection.settings)
        if unsuitable and len(unsuitable) == len(gpus) and not failures:
            raise unsuitable[0] if names else AgentError(" ".join(sorted(map(str, unsuitable))))
        wanted = self._work_out(selection)
        self._refuse_a_mistake(selection, wanted)
        self._backend.find_programs()
        for desired in wanted.groups:
            check_location(desired.paths)
        self._warn_of_absences(selection, wanted, names)
        return wanted

    def _refuse_a_mistake(self, selection: Selection, wanted: Wanted) -> None:
        """Raise where a GPU that does not fit the settings shows that those are wrong."""
        in_force = {each.gpu.uuid for each in self.wanted.groups}
        for gpu, error in self._misfits(selection, self._chosen(selection.settings)).items():
            own_names = {gpu.uuid} if gpu.instance else {gpu.uuid, gpu.index}
            if not wanted.groups or gpu.uuid in in_force or own_names & set(selection.mentioned):
                raise error

    async def apply(self, load: Callable[[], Awaitable[Selection]]) -> None:
        """Put a configuration in force, or raise and keep the one that is."""
        async with self._turn:
            selection = await load()
            self.wanted = await self.check(selection)
            is_first = self.selection is None
            self.selection = selection
            self._considered = dict(self._inventory.found)
            await self.manager.converge(self.wanted, is_first and not self.manager.adopted)
            self._show_skipped()
        if is_first:
            tasks = self.manager.tasks
            tasks.every("following the configuration", CONVERGE_INTERVAL, self._converge)
            tasks.every("looking for new GPUs", LOOK_INTERVAL, self._look_again, LOOK_INTERVAL)

    async def _converge(self) -> None:
        async with self._turn:
            if self.selection and self._considered != self._inventory.found:
                self._considered = dict(self._inventory.found)
                try:
                    self.wanted = self._work_out(self.selection)
                except AgentError as error:
                    self._warn_once(f"skipping a GPU until it is usable: {error}")
            await self.manager.converge(self.wanted)
            self._show_skipped()

    def _show_skipped(self) -> None:
        for number, group in enumerate(self.manager.groups.values()):
            group.remark(skipped_gpus=() if number else self._skipped)

    async def _look_again(self) -> None:
        if selection := self.selection:
            with contextlib.suppress(AgentError, OSError):  # each group reports a sick driver
                self._warn_of_absences(selection, self.wanted, await self._look(selection))

    async def _look(self, selection: Selection) -> list[int | str]:
        """Ask NVML about the selected GPUs, and return the names by which they were asked for."""
        names = selection.settings.gpus
        if any(map(is_mig_uuid, names)):
            names = []  # an instance is found through its card, which could be any
        if any(isinstance(name, int) for name in names):
            # A number stays with its GPU, also where NVML now uses that index for another.
            uuids = {number: uuid for uuid, number in self._numbers().items()}
            names = [uuids.get(name, name) if isinstance(name, int) else name for name in names]
        opened = await self._inventory.look(names)
        if selection.settings.uses_mig and self.selection:
            opened |= await self._follow_layouts()
        if opened and any(group.is_stopped for group in self.manager.groups.values()):
            with contextlib.suppress(AgentError):  # a hung GPU must not fail a reload
                await self._inventory.close_handles()  # a stopped one must stay closed for a reset
        return names

    async def _follow_layouts(self) -> bool:
        """Follow the cards' MIG layouts, and say whether that opened a card that was closed.

        A stopped card without MIG is left closed. One with MIG is not, since its instances must be
        stopped for their layout to change.
        """
        groups = self.manager.groups.values()
        closed = {g.desired.gpu.card_uuid for g in groups if g.is_stopped}
        closed -= {g.desired.gpu.card_uuid for g in groups if not g.is_stopped}
        cards = {
            uuid for uuid, gpu in self._inventory.found.items() if gpu.mig or uuid not in closed
        }
        await self._inventory.follow_layouts(cards)
        return bool(cards & closed)

    def _numbers(self) -> dict[str, int]:
        return recorded_numbers(self._flags.root, self._flags.simulate) | self._inventory.numbers

    def _chosen(self, settings: MachineSettings) -> list[Gpu]:
        """Return the selected GPUs that MPS can work on."""
        gpus = self._inventory.numbered(self._numbers())
        if settings.uses_mig:
            gpus = [each for gpu in gpus for each in gpu.numbered_instances() or [gpu]]
        return [g for g in gpus if not g.blocker and settings.selects(g.uuid, g.index, g.card_uuid)]

    @staticmethod
    def _misfits(selection: Selection, gpus: Sequence[Gpu]) -> dict[Gpu, UsageError]:
        """Find the GPUs that the settings do not fit, such as one that is smaller than a limit."""
        misfits = {}
        for gpu in gpus:
            try:
                selection.describe([gpu])
            except UsageError as error:
                misfits[gpu] = error
        return misfits

    def _work_out(self, selection: Selection) -> Wanted:
        settings = selection.settings
        gpus = self._inventory.numbered(self._numbers())
        for gpu in gpus:
            if gpu.index != (index := self._inventory.found[gpu.uuid].index):
                self._warn_once(
                    f"NVML lists {gpu.uuid} as GPU {index}, but here it is GPU {gpu.index}, so "
                    f"that each group in {settings.root} keeps its GPU"
                )
        unsuitable = {gpu.uuid for gpu in gpus if gpu.blocker}
        cards = {gpu.index for gpu in gpus}
        chosen = {gpu.uuid: gpu for gpu in self._chosen(settings)}
        misfits = self._misfits(selection, list(chosen.values()))

        def drops(uuid: str, number: int | None) -> bool:
            if uuid in chosen:
                return False
            if is_mig_uuid(uuid) and (number in cards or not settings.uses_mig):
                return True  # unlike a GPU that is missing, it has been removed on purpose
            return uuid in unsuitable or not settings.selects(uuid, number)

        return Wanted(selection.describe([g for g in chosen.values() if g not in misfits]), drops)

    def _warn_of_absences(
        self, selection: Selection, wanted: Wanted, names: Sequence[int | str]
    ) -> None:
        gpus, failures = self._inventory.answers(names)
        gpus = [self._inventory.found[gpu.uuid] for gpu in gpus]
        blockers = _blockers(gpus, selection.settings)
        if selection.settings.uses_mig:
            blockers += [_no_instances(gpu) for gpu in gpus if gpu.mig and not gpu.instances]
        blockers += self._misfits(selection, self._chosen(selection.settings)).values()
        self._skipped = tuple(sorted(map(str, blockers)))
        for problem in (*sorted(map(str, failures)), *self._skipped):
            self._warn_once(f"skipping a GPU until it is usable: {problem}")
        # A misspelt UUID would leave its GPU with the defaults, but a missing GPU may come back.
        supervised = (each.gpu for each in wanted.groups)
        there = {name for gpu in supervised for name in (gpu.index, gpu.uuid, gpu.card_uuid)}
        for name in set(selection.mentioned) - there:
            self._warn_once(f"the table [gpu.{name}] applies to no supervised GPU now")
        is_current = all(gpu.uuid in self._inventory.numbers for gpu in gpus)
        if is_current and not failures and all(x.done() for x in self._inventory.lookups.values()):
            for name in {n for n in selection.settings.gpus if isinstance(n, int)} - there:
                self._warn_once(
                    f"no GPU has the number {name} here, since NVML's GPU {name} has another. "
                    "Select the missing GPU by its UUID."
                )

    def _warn_once(self, message: str) -> None:
        if message not in self._logged:
            self._logged.add(message)
            log.warning("%s", message)


def _blockers(gpus: Sequence[Gpu], settings: MachineSettings) -> list[UsageError]:
    """Say why each of these cards cannot be used, neither whole nor through MIG instances."""
    return [gpu.blocker for gpu in gpus if gpu.blocker and not (gpu.mig and settings.uses_mig)]


def _no_instances(card: Gpu) -> UsageError:
    return UsageError(
        f"{card} is in MIG mode, and has no instance that the agent may use",
        "Create instances with `nvidia-smi mig`. The agent finds them by itself.",
    )


def as_configured(
    gpu: Gpu, source: str, settings: MachineSettings, name: str | None = None
) -> Desired:
    """Return what the settings ask of one GPU. Its group is gpuN, unless it is given a name."""
    try:
        gpu = settings.sized(gpu)
        limits = settings.limits_on(gpu)
    except UsageError as error:
        raise error.within(gpu) from None
    name = name or gpu.default_group
    return Desired(name, gpu, source, settings.root, settings.of_group(), limits)
