"""Carries out what an operator asks of a group, or refuses it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Protocol

from msgspec.structs import replace

from mps_agent.linux.cgroups import placement_of
from mps_agent.linux.clock import clock
from mps_agent.linux.procfs import describe
from mps_agent.model.codes import Code
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.gpu import too_few_sms
from mps_agent.model.limits import LimitRequest, Limits
from mps_agent.model.overrides import Overrides
from mps_agent.model.status import GroupStatus, State
from mps_agent.model.text import count, listing
from mps_agent.mps import control
from mps_agent.mps.protocol import ControlError
from mps_agent.rundir import admin
from mps_agent.rundir.admin import Progress
from mps_agent.service.logs import group_log
from mps_agent.supervisor import machine
from mps_agent.supervisor.adapters import Daemon, GroupDirectory
from mps_agent.supervisor.desired import Desired
from mps_agent.supervisor.gpu import GpuControl, HardwareWatch
from mps_agent.supervisor.machine import Phase
from mps_agent.supervisor.policy import Orphans
from mps_agent.supervisor.recorder import EventRecorder
from mps_agent.supervisor.runner import DaemonRunner

LIMITS_BACK_WITHIN = 15.0


class GroupView(Protocol):
    """What a request can see of its group."""

    desired: Desired
    status: GroupStatus
    events: EventRecorder
    hardware: HardwareWatch

    async def until(
        self, condition: Callable[[], object], timeout: float | None = None
    ) -> bool: ...

    async def clients(self, deadline: float) -> list[int]: ...


class Operations:
    """Carries out `restart`, `stop`, `start`, `limits` and `ctl` for one group."""

    def __init__(
        self,
        group: GroupView,
        runner: DaemonRunner,
        daemon: Daemon,
        gpu: GpuControl,
        directory: GroupDirectory,
        changed: Callable[[], None],
    ) -> None:
        self._group = group
        self._name = group.desired.name
        self._runner = runner
        self._daemon = daemon
        self._gpu = gpu
        self._directory = directory
        self._changed = changed
        self._log = group_log(self._name)
        self._changing = asyncio.Lock()  # so that each caller is told the outcome of its own change
        self._passing = asyncio.Lock()  # so that a probe never waits behind more than one `ctl`
        self.drains = 0  # requests that are waiting for the clients

    async def answer(self, request: admin.Request, progress: Progress) -> str:
        match request:
            case admin.Restart():
                return await self._restart(request, progress)
            case admin.Stop():
                return await self._stop(request, progress)
            case admin.Start():
                return await self._start(progress)
            case admin.Limit():
                return await self._limit(request, progress)
            case admin.Control(line):
                return await self._control(line, progress)

    async def _restart(self, request: admin.Restart, progress: Progress) -> str:
        if self._directory.overrides.stopped:
            raise AgentError(f"{self._name} is stopped", f"`start {self._name}` shares it again.")
        restarts = self._runner.machine.restarts
        async with self._clients_allow(request, progress):
            # If the daemon was replaced while this request waited, that was all that it asked for.
            if request.force or self._runner.machine.restarts == restarts:
                self._runner.handle(machine.RestartWanted(cut_off_clients=request.force))
        return await self._limits_back()

    async def _stop(self, request: admin.Stop, progress: Progress) -> str:
        if not request.force and not self._directory.overrides.stopped:
            await self._refuse_if_clients_are_unknown()
        async with self._clients_allow(request, progress), self._changing:
            if not self._directory.overrides.stopped:
                self._group.events.record(Code.STOPPED_BY_OPERATOR, "an operator stopped the group")
            self._override(replace(self._directory.overrides, stopped=True), progress)
            await self._group.until(lambda: self._runner.machine.phase is Phase.STOPPED)
            await self._gpu.release()
            if self._daemon.orphans:
                raise AgentError(Orphans(self._daemon.orphans).reason.message)
        return f"{self._name} is stopped. CUDA processes on its GPU now run without limits."

    async def _start(self, progress: Progress) -> str:
        async with self._changing:
            await self._group.until(lambda: self._runner.machine.phase is not Phase.REAPING)
            self._refuse_if_stopping()
            hardware = self._group.hardware
            if self._directory.overrides.stopped or hardware.state.reset_due:
                message = "an operator started the group"
                if hardware.state.reset_due:
                    message += ", so its GPU counts as reset"
                    hardware.note_reset()
                self._group.events.record(Code.START_REQUESTED, message)
            self._override(replace(self._directory.overrides, stopped=False), progress)
        return await self._limits_back()

    async def _limit(self, request: admin.Limit, progress: Progress) -> str:
        if self._group.desired.tenancy:
            raise AgentError(
                f"the ceiling of {self._name} follows its tenants' shares, so it cannot be set by "
                "hand",
                "Change the pods' shares.",
            )
        asked = LimitRequest.parse(request.memory, request.threads)
        new = asked.on(self._group.desired.gpu.memory_mib)
        async with self._changing:
            configured = self._group.desired.limits
            overrides = self._directory.overrides
            old = configured if request.reset else overrides.limits(configured)
            wanted = Limits(
                (old if request.memory is None else new).memory_mib,
                (old if request.threads is None else new).thread_percentage,
            )
            if why := too_few_sms(wanted.thread_percentage, self._group.desired.gpu.sms):
                progress(str(why))
            message = f"an operator set the limits to {wanted}"
            self._group.events.record(Code.LIMITS_CHANGED, message)
            self._override(overrides.with_limits(wanted, configured), progress)
            if overrides.stopped:
                return f"{self._name} is stopped; once started, it gives each client {wanted}"
            try:
                answer = await self._limits_back()
            except AgentError as error:
                raise AgentError(f"the limits are kept, but not in force yet: {error}") from None
        return f"{answer}\nClients that are already running keep the limits that they got."

    async def _control(self, line: str, progress: Progress) -> str:
        if not line.strip() or not control.is_sendable(line):
            raise UsageError(f"a command is one line of 1 to {control.MAX_COMMAND} bytes.")
        if line.lstrip().startswith("quit"):
            raise UsageError("the agent would replace the daemon", "Use `restart` or `stop`.")
        if line.lstrip().startswith("shutdown_server") or "-1" in line.split():
            raise UsageError(
                "a daemon can take -1 for its server's pid, and would then signal every process",
                "To replace the server, use `restart`.",
            )
        async with self._passing:
            if not self._runner.machine.responsive:
                raise self._not_ready()
            if not line.startswith(("get_", "ps")):
                self._log.info("sending the daemon: %s", line)
            try:
                reply = await self._daemon.send(line)
            except ControlError as error:
                cure = error.code.cure_for(self._name) if error.code else error.cure
                raise AgentError(error.cause, cure) from None
        if reply.startswith("Unknown command"):
            raise UsageError(f"{reply}", "`man nvidia-cuda-mps-control` lists the commands.")
        if line.startswith("set_"):
            progress("The agent sets limits and priority back within 2 s; `limits` changes them.")
        return reply

    @contextlib.asynccontextmanager
    async def _clients_allow(
        self, request: admin.Interruption, progress: Progress
    ) -> AsyncIterator[None]:
        """Enter once the request may go ahead as far as clients are concerned, or refuse it."""
        began = clock()
        said = None
        if request.drain:
            self.drains += 1
        try:
            while clients := await self._in_the_way(request):
                serving = f"{count(len(clients), 'client')}: {self._name_clients(clients)}"
                late = request.timeout is not None and clock() - began >= request.timeout
                if request.force and late:
                    break
                if late:
                    cure = "To cut them off, add --force."
                    raise AgentError(f"{self._name} is still serving {serving}", cure)
                if not request.drain:
                    cure = "To cut them off, add --force; to wait, --drain."
                    raise AgentError(f"{self._name} is serving {serving}", cure)
                if clients != said:
                    progress(f"{self._name}: waiting for {serving}")
                    said = clients
                await asyncio.sleep(0.25)
            self._refuse_if_stopping()
            yield
        finally:
            if request.drain:
                self.drains -= 1
            self._changed()

    def _name_clients(self, pids: Sequence[int]) -> str:
        """Name each client's pod once. Only a process outside pods is named by its pid."""
        pods = {tenant.uid: f"pod {tenant}" for tenant in self._group.desired.tenants}
        places = ((pid, placement_of(pid)) for pid in pids)
        names = ((at and pods.get(at.pod_uid)) or describe(pid) for pid, at in places)
        return listing(dict.fromkeys(names), 60)

    async def _in_the_way(self, request: admin.Interruption) -> list[int]:
        if request.force and not request.drain:
            return []
        clients = await self._group.clients(control.DEADLINE + 1)
        # A hung daemon is replaced as automatic recovery would: its servers live on.
        spares_servers = isinstance(request, admin.Restart) and not request.force
        return [] if spares_servers and not self._runner.machine.responsive else clients

    def _not_ready(self) -> AgentError:
        status = self._group.status
        return AgentError(f"{self._name} is {status.state}: {status.reason}", status.advice)

    async def _refuse_if_clients_are_unknown(self) -> None:
        """Refuse while a shortage hides what the last agent left running."""
        if not await self._group.until(lambda: self._daemon.has_inherited, control.DEADLINE):
            raise AgentError(
                f"the agent cannot tell yet whether {self._name} has clients: "
                f"{self._group.status.reason}",
                "To stop it anyway, add --force.",
            )

    def _refuse_if_stopping(self) -> None:
        if self._group.status.state is State.STOPPING:
            raise AgentError(f"{self._name} is shutting down.")

    def _override(self, overrides: Overrides, progress: Progress) -> None:
        self._directory.overrides = overrides
        try:
            self._directory.save_overrides()
        except OSError as error:  # a full disk must not stand in an operator's way
            progress(f"This will not outlast the agent until it can be saved: {error.strerror}.")
        self._changed()

    async def _limits_back(self) -> str:
        group = self._group
        runner = self._runner

        def back() -> bool:
            return runner.machine.answered and group.status.limits == group.status.wanted_limits

        def hopeless() -> bool:
            return runner.machine.phase in (Phase.WAITING, Phase.STOPPED)

        def settled() -> bool:  # a client that comes before the first server is refused
            return back() and group.status.reason_code != Code.SERVER_STARTING

        await group.until(lambda: settled() or hopeless(), LIMITS_BACK_WITHIN)
        if not back():
            raise self._not_ready()
        status = group.status
        answer = f"{self._name}: daemon {status.daemon_pid} gives each client {status.limits}"
        if status.reason_code == Code.GPU_UNHEALTHY:
            answer += f"\nBut {status.reason}."
        return answer
