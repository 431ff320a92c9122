"""The manager keeps the groups of any source, one for each GPU's UUID, by carrying out plans."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from mps_agent.linux.clock import clock
from mps_agent.model.codes import Code, Reason
from mps_agent.model.errors import AgentError
from mps_agent.model.gpu import Setup
from mps_agent.service.logs import FailureLog, group_log, log
from mps_agent.service.tasks import all_tasks
from mps_agent.supervisor.adapters import Parts, Root
from mps_agent.supervisor.desired import Desired
from mps_agent.supervisor.group import Group
from mps_agent.supervisor.plan import (
    Adopt,
    Create,
    Existing,
    Remove,
    Rename,
    Retire,
    Wait,
    out_of_place,
    plan,
)

RETRY_INTERVAL = 2.0
SetupStep = Callable[[], Awaitable[object]]


class Wanted(Struct, frozen=True):
    """A source's groups. Any other group stays as it is, unless `drops` rules it out."""

    groups: Sequence[Desired] = ()
    drops: Callable[[str, int | None], bool] = lambda uuid, number: False


class GroupManager:
    """The manager starts, updates and ends groups, and cuts no client off before the end."""

    def __init__(self, root: Root) -> None:
        self.groups: dict[str, Group] = {}
        self.adopted = False  # whether an earlier agent left anything running
        self.tasks = all_tasks.branch()  # whatever can start a group, and so must end first
        self._root = root
        self._on_start: Callable[[Group], None] = lambda group: None
        self._turn = asyncio.Lock()
        self._reached: Wanted | None = None
        self._setting_up = False
        self._failures: dict[SetupStep, Reason] = {}
        self._failure_log = FailureLog(log, "bringing the groups into line")

    async def start(self, *steps: SetupStep) -> None:
        """Adopt what an earlier agent left running, from its files alone. Then take the steps.

        A step that fails ends an agent that has adopted nothing. Any other agent has clients to
        look after, so it reports the failure, and tries that step again until it works.
        """
        self._setting_up = True
        await self.converge(Wanted())
        self.adopted = self._setting_up = bool(self.groups)
        for step in steps:
            if not await self._attempt(step):
                self.tasks.once("setting up", self._retry(step))
        self._setting_up = False
        self._show_setup()

    def for_each_group(self, callback: Callable[[Group], None]) -> None:
        """Call back with every group, now and as each one starts."""
        self._on_start = callback
        for group in self.groups.values():
            callback(group)

    async def converge(
        self, wanted: Wanted, all_or_none: bool = False, wait_for_lock: bool = False
    ) -> None:
        """Do what can be done now. What must wait is left to a later call.

        With `all_or_none`, a group that cannot start is raised, and no other starts either. With
        `wait_for_lock`, a group that cannot have its directory is `down` until it can.
        """
        async with self._turn:
            if wanted is self._reached:
                return
            by_gpu = {desired.gpu.uuid: desired for desired in wanted.groups}
            for uuid in by_gpu.keys() & self.groups.keys():
                group = self.groups[uuid]
                as_now = group.desired
                group.update(replace(by_gpu[uuid], name=as_now.name, tenancy=as_now.tenancy))
            names = {uuid: desired.name for uuid, desired in by_gpu.items()}
            existing, setups = await self._look(names, wanted)
            if any(each.running and not each.foreign for each in existing):
                all_or_none = False  # giving up would leave that daemon unsupervised
            steps = plan(names, existing)
            waits = {step.uuid: step for step in steps if isinstance(step, Wait)}
            starts = [step for step in steps if isinstance(step, Adopt | Create)]

            retired = await self._retire({s.name for s in steps if isinstance(s, Retire)})
            unmoved = self._move([step for step in steps if isinstance(step, Remove | Rename)])
            homeless = by_gpu.keys() - self.groups.keys() - {step.uuid for step in starts}
            failures = [*unmoved.values(), *(_name_taken(waits[u], existing) for u in homeless)]
            if failures and all_or_none:
                raise failures[0]
            to_start = []
            for step in (step for step in starts if step.name not in unmoved):
                if step.uuid in by_gpu:
                    to_start.append(replace(by_gpu[step.uuid], name=step.name))
                elif setup := setups.get(step.name):
                    to_start.append(self._root.as_left(step.name, setup))
            failures += self._start(to_start, retired, all_or_none, wait_for_lock)

            for uuid, group in self.groups.items():
                group.remark(pending=str(waits[uuid]) if uuid in waits else None)
            self._failure_log.about(failures)
            self._reached = None if waits or failures else wanted

    async def close(
        self, drain_timeout: float = 0, is_urgent: Callable[[], bool] = lambda: False
    ) -> None:
        """End every group, after serving its clients until the timeout, or until it is urgent."""
        self.tasks.cancel()
        deadline = clock() + drain_timeout

        def patient() -> bool:
            return clock() < deadline and not is_urgent()

        if not all(await asyncio.gather(*(g.close(patient) for g in self.groups.values()))):
            raise AgentError("a GPU is left in exclusive compute mode", "Run `mps-agent reap`.")
        log.info("stopped")

    async def _attempt(self, step: SetupStep) -> bool:
        try:
            await step()
            self._failures.pop(step, None)
        except (AgentError, OSError) as error:
            if not self.adopted:
                raise
            failure = error if isinstance(error, AgentError) else AgentError(str(error))
            self._failures[step] = Code.SETUP_FAILED.reason(failure.cause, cure=failure.cure)
        self._show_setup()
        return step not in self._failures

    async def _retry(self, step: SetupStep) -> None:
        while step in self._failures:
            await asyncio.sleep(RETRY_INTERVAL)
            await self._attempt(step)

    def _setup_trouble(self) -> Reason | None:
        under_way = Code.SETTING_UP.reason() if self._setting_up else None
        return next(iter(self._failures.values()), under_way)

    def _show_setup(self) -> None:
        for group in self.groups.values():
            group.remark(setup=self._setup_trouble())

    async def _look(
        self, names: Mapping[str, str], wanted: Wanted
    ) -> tuple[list[Existing], dict[str, Setup | None]]:
        """Describe the directories that concern us, and give the unsupervised ones' setups."""
        existing = [
            Existing(
                group.desired.name,
                uuid,
                supervised=True,
                dropped=wanted.drops(uuid, group.desired.gpu.index),
                stopped=group.is_stopped,
            )
            for uuid, group in self.groups.items()
        ]
        setups = {}
        for each, binding in self._root.survey(names, [each.name for each in existing]):
            setups[each.name] = binding.setup if binding else None
            dropped = bool(binding and wanted.drops(binding.uuid, binding.index))
            existing.append(replace(each, dropped=dropped))

        # Mounts and clients take long to look for, so that is done only where the plan needs it.
        leaving = out_of_place(names, existing)
        mounted = {name for name in leaving if await self._root.is_mounted(name)}
        idle = [group for group in self.groups.values() if group.desired.name in leaving]
        for _ in range(2):  # twice, since the slowest group makes the others' answers old
            answers = await asyncio.gather(*(group.is_idle() for group in idle))
            idle = [group for group, is_idle in zip(idle, answers, strict=True) if is_idle]
        unused = {group.desired.name for group in idle}
        return [
            replace(
                each,
                mounted=each.name in mounted,
                has_clients=each.supervised and each.name not in unused,
            )
            for each in existing
        ], setups

    async def _retire(self, names: set[str]) -> dict[str, Group]:
        retired = {uuid: g for uuid, g in self.groups.items() if g.desired.name in names}
        for name in sorted(names):
            group_log(name).info("ending the group, since the configuration renames or drops it")
        await asyncio.gather(*(group.close() for group in retired.values()))
        for uuid in retired:
            del self.groups[uuid]
        return retired

    def _move(self, steps: Sequence[Remove | Rename]) -> dict[str, Exception]:
        """Rename and remove directories. Return each name that is not as planned, with why."""
        failures: dict[str, Exception] = {}
        for step in steps:
            try:
                if isinstance(step, Rename):
                    self._root.rename(step.name, step.new_name)
                else:
                    self._root.remove(step.name)
                    group_log(step.name).info("removed its directory")
            except (AgentError, OSError) as error:
                names = [step.name, step.new_name] if isinstance(step, Rename) else [step.name]
                failures |= dict.fromkeys(names, error)
        return failures

    def _start(
        self,
        wanted: Sequence[Desired],
        retired: Mapping[str, Group],
        all_or_none: bool,
        wait_for_lock: bool,
    ) -> list[Exception]:
        failures: list[Exception] = []
        opened: list[tuple[Desired, Parts]] = []
        with contextlib.ExitStack() as on_failure:
            for desired in wanted:
                parts = self._root.open(desired)
                on_failure.callback(parts.directory.undo)
                try:
                    if not wait_for_lock:
                        parts.directory.take()
                    opened.append((desired, parts))
                except AgentError as error:
                    if all_or_none:
                        raise
                    parts.directory.undo()
                    failures.append(error)
            on_failure.pop_all()
        for desired, parts in opened:
            before = retired.get(desired.gpu.uuid)
            group = Group(desired, parts, self._setup_trouble(), before)
            self.groups[desired.gpu.uuid] = group
            if before:
                group.events.record(Code.RENAMED, f"the group was {before.desired.name}")
            self._on_start(group)
        return failures


def _name_taken(wait: Wait, existing: Sequence[Existing]) -> AgentError:
    holder = next((each.uuid for each in existing if each.name == wait.new_name), None)
    return AgentError(
        f"group {wait.new_name} is for {holder}, and a client or a container still uses it",
        f"End those, or give {wait.uuid} another name.",
    )
