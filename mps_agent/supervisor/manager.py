"""A host's supervisors, brought in line with a plan without cutting any client off."""

import contextlib
from collections.abc import Callable, Sequence

from mps_agent.linux.logs import FailureLog, log
from mps_agent.linux.mounts import is_mounted
from mps_agent.model.errors import AgentError
from mps_agent.rundir.lock import ContainerMounts, GroupLock
from mps_agent.supervisor import machine
from mps_agent.supervisor.desired import Backend, GroupSpec
from mps_agent.supervisor.group import QUICK_LOOK, Group


class GroupManager:
    def __init__(
        self,
        driver: Backend,
        mounts: ContainerMounts | None = None,
        before_start: Callable[[Group], None] = lambda group: None,
    ) -> None:
        self.driver, self._mounts, self._before_start = driver, mounts, before_start
        self._groups: dict[str, Group] = {}  # by GPU UUID
        self._failure_log = FailureLog(log, "starting a group")

    @property
    def groups(self) -> list[Group]:
        return list(self._groups.values())

    def start(self, specs: Sequence[GroupSpec]) -> None:
        """All of them, or none and nothing left behind."""
        claims = [GroupLock(spec.paths, self._mounts) for spec in specs]
        with contextlib.ExitStack() as on_failure:
            for claim in claims:
                on_failure.callback(claim.undo)
                claim.take()
            on_failure.pop_all()
        for spec, claim in zip(specs, claims, strict=True):
            group = self._groups[spec.gpu.uuid] = Group(spec, self.driver, claim)
            self._before_start(group)
            group.start()

    async def converge(self, specs: Sequence[GroupSpec]) -> None:
        """One step. What has to wait for clients is left to a later one."""
        wanted = {spec.gpu.uuid: spec for spec in specs}
        for uuid, group in list(self._groups.items()):
            if spec := wanted.get(uuid):
                group.configure(spec.limits, spec.options)
            if spec is None or spec.paths.name != group.name:
                await self._drop(group, spec)
            else:
                await _change_mode(group)

        taken, failures = {group.name for group in self.groups}, []
        for uuid, spec in wanted.items():
            if uuid not in self._groups and spec.paths.name not in taken:
                try:
                    self.start([spec])
                except AgentError as error:
                    failures.append(error)
        self._failure_log.about(failures)

    async def _drop(self, group: Group, successor: GroupSpec | None) -> None:
        change = f"it becomes {successor.paths.name}" if successor else "it is dropped"
        if successor and group.book.orders.stopped:
            _note(group, f"{change} once it is started")
        elif await _is_idle(group, change):
            await group.stop()
            del self._groups[group.loop.spec.gpu.uuid]
            if not is_mounted(group.claim.paths.directory):
                with contextlib.suppress(OSError):
                    group.claim.remove()
            group.claim.release()


async def _change_mode(group: Group) -> None:
    loop = group.loop
    with contextlib.suppress(AgentError, OSError):  # the programs are gone, so no restart
        if not loop.machine.answered or await loop.daemon.is_in_mode(loop.spec.options.multi_user):
            _note(group, None)
        elif await _is_idle(group, "the daemon restarts to change multi-user mode"):
            loop.handle(machine.Restart(cut_off_clients=False))


async def _is_idle(group: Group, change: str) -> bool:
    if not group.clients():
        await group.refresh(QUICK_LOOK)
    idle = not group.clients()
    if idle:
        group.log.info("%s, as configured", change)
    _note(group, None if idle else f"{change} once its clients have left")
    return idle


def _note(group: Group, pending: str | None) -> None:
    if pending != group.pending:
        group.pending = pending
        if pending:
            group.log.info("%s", pending)
        group.publish()
