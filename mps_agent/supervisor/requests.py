"""What an operator can ask of a supervisor, and when it says no."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from mps_agent.linux.procfs import describe
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.limits import LimitRequest, Limits
from mps_agent.model.status import State
from mps_agent.model.text import count, listing
from mps_agent.mps import control
from mps_agent.rundir import admin
from mps_agent.rundir.overrides import Overrides
from mps_agent.supervisor import machine
from mps_agent.supervisor.admin import Progress
from mps_agent.supervisor.machine import Phase

if TYPE_CHECKING:
    from mps_agent.supervisor.group import Group

LIMITS_BACK_WITHIN = 15.0


class Requests:
    def __init__(self, supervisor: "Group") -> None:
        self._group = supervisor
        self._changing = asyncio.Lock()  # so that each caller is told the outcome of its own change
        self._passing = asyncio.Lock()  # so that a probe never waits behind more than one `ctl`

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
        group = self._group
        if group.book.orders.stopped:
            raise AgentError(f"{group.name} is stopped. Use `mps-agent start {group.name}`.")
        async with self._undisturbed(request, progress):
            group.loop.handle(machine.Restart(cut_off_clients=request.force))
        return await self._limits_back()

    async def _stop(self, request: admin.Stop, progress: Progress) -> str:
        group = self._group
        async with self._undisturbed(request, progress), self._changing:
            self._order(replace(group.book.orders, stopped=True), progress)
            await asyncio.shield(group.let_go())
        return f"{group.name} is stopped. CUDA processes on its GPU now run without limits."

    async def _start(self, progress: Progress) -> str:
        group = self._group
        async with self._changing:
            await group.changes.until(lambda: group.loop.machine.phase is not Phase.REAPING)
            self._refuse_if_leaving()
            self._order(replace(group.book.orders, stopped=False), progress)
            group.loop.handle(machine.Start())
        return await self._limits_back()

    async def _limit(self, request: admin.Limit, progress: Progress) -> str:
        group = self._group
        if group.ledger.tenants_known is not None:
            raise AgentError(
                f"the ceiling of {group.name} follows its tenants' shares, so it cannot be set by "
                "hand. Change the pods' shares."
            )
        asked = LimitRequest.parse(request.memory, request.threads)
        new = asked.on(group.loop.spec.gpu.memory_mib)
        async with self._changing:
            old = group.configured if request.reset else group.loop.spec.limits
            wanted = Limits(
                (old if request.memory is None else new).memory_mib,
                (old if request.threads is None else new).thread_percentage,
            )
            self._order(group.book.orders.with_limits(wanted, group.configured), progress)
            group.log.info("an operator set the limits to %s", wanted)
            group.configure(group.configured)
            if group.book.orders.stopped:
                return f"{group.name} is stopped; once started, it gives each client {wanted}"
            try:
                answer = await self._limits_back()
            except AgentError as error:
                raise AgentError(f"the limits are kept, but not in force yet: {error}") from None
        return f"{answer}\nClients that are already running keep the limits that they got."

    async def _control(self, line: str, progress: Progress) -> str:
        group = self._group
        if not line.strip() or not control.is_sendable(line):
            raise UsageError(f"a command is one line of 1 to {control.MAX_COMMAND} bytes.")
        if line.lstrip().startswith("quit"):
            raise UsageError("the agent would replace the daemon. Use `restart` or `stop`.")
        async with self._passing:
            if not group.status.daemon_pid or group.loop.machine.misses:
                raise AgentError(f"{group.name} is {group.status.state}: {group.status.reason}")
            if not line.startswith(("get_", "ps")):
                group.log.info("an operator sends: %s", line)
            reply = await group.loop.daemon.ask(line)
        if reply.startswith("Unknown command"):
            raise UsageError(f"{reply}. `man nvidia-cuda-mps-control` lists the commands.")
        if line.startswith("set_"):
            progress("The agent sets limits and priority back within 2 s; `limits` changes them.")
        return reply

    @contextlib.asynccontextmanager
    async def _undisturbed(
        self, request: admin.Interruption, progress: Progress
    ) -> AsyncIterator[None]:
        """Entered once the request may go ahead, as far as clients are concerned."""
        group, began, said = self._group, time.monotonic(), None
        group.drains += request.drain
        try:
            while clients := await self._in_the_way(request):
                serving = f"{count(len(clients), 'client')}: {listing(map(describe, clients), 60)}"
                late = request.timeout is not None and time.monotonic() - began >= request.timeout
                if not request.drain or late:
                    if request.force:
                        break
                    raise AgentError(
                        f"{group.name} is {'still ' * late}serving {serving}. "
                        f"To cut them off, add --force{'' if late else '; to wait, --drain'}."
                    )
                if clients != said:
                    progress(f"{group.name}: waiting for {serving}")
                    said = clients
                await asyncio.sleep(0.25)
            self._refuse_if_leaving()
            yield
        finally:
            group.drains -= request.drain
            group.publish()

    async def _in_the_way(self, request: admin.Interruption) -> list[int]:
        group = self._group
        if request.force and not request.drain:
            return []
        await group.refresh(control.DEADLINE + 1)
        # A hung daemon is replaced as automatic recovery would: its servers live on.
        working = group.status.daemon_pid and not group.loop.machine.misses
        harmless = isinstance(request, admin.Restart) and not working and not request.force
        return [] if harmless else group.clients()

    def _refuse_if_leaving(self) -> None:
        if self._group.status.state is State.STOPPING:
            raise AgentError(f"{self._group.name} is shutting down.")

    def _order(self, orders: Overrides, progress: Progress) -> None:
        self._group.book.orders = orders
        try:
            self._group.book.save()
        except OSError as error:  # a full disk must not stand in an operator's way
            progress(f"This will not outlast the agent until it can be saved: {error.strerror}.")

    async def _limits_back(self) -> str:
        group, loop = self._group, self._group.loop

        def back() -> bool:
            return loop.machine.answered and group.status.limits == group.status.wanted_limits

        def hopeless() -> bool:
            return loop.machine.phase in (Phase.WAITING, Phase.STOPPED)

        await group.changes.until(lambda: back() or hopeless(), LIMITS_BACK_WITHIN)
        status = group.status
        if not back():
            raise AgentError(f"{group.name} is {status.state}: {status.reason}")
        return f"{group.name}: daemon {status.daemon_pid} gives each client {status.limits}"
