"""What an operator can ask of a supervisor, and when it says no."""

from typing import TYPE_CHECKING

from mps_agent.errors import AgentError
from mps_agent.groups import admin
from mps_agent.groups.status import State
from mps_agent.mps import control
from mps_agent.supervisor import machine
from mps_agent.supervisor.admin import Progress
from mps_agent.system.procfs import describe
from mps_agent.text import count, listing

if TYPE_CHECKING:
    from mps_agent.supervisor.group import Supervisor

LIMITS_BACK_WITHIN = 15.0


class Requests:
    def __init__(self, supervisor: "Supervisor") -> None:
        self._group = supervisor

    async def answer(self, request: admin.Request, progress: Progress) -> str:
        return await self._restart(request)

    async def _restart(self, request: admin.Restart) -> str:
        group = self._group
        if not request.force:
            await group.refresh(control.DEADLINE + 1)
            # A hung daemon is replaced as automatic recovery would: its servers live on.
            working = group.status.daemon_pid and not group.loop.machine.misses
            if working and (clients := group.clients()):
                raise AgentError(
                    f"{group.name} is serving {count(len(clients), 'client')}: "
                    f"{listing(map(describe, clients), most=60)}. "
                    "A restart cuts them off; add --force to do that."
                )
        if group.status.state is State.STOPPING:
            raise AgentError(f"the agent of {group.name} is shutting down.")
        group.loop.handle(machine.Restart(cut_off_clients=request.force))
        return await self._limits_back()

    async def _limits_back(self) -> str:
        group, loop = self._group, self._group.loop

        def back() -> bool:
            return loop.machine.answered and group.status.limits == group.status.wanted_limits

        def hopeless() -> bool:
            return loop.machine.phase in (machine.Phase.WAITING, machine.Phase.STOPPED)

        await group.changes.until(lambda: back() or hopeless(), LIMITS_BACK_WITHIN)
        status = group.status
        if not back():
            raise AgentError(f"{group.name} is {status.state}: {status.reason}")
        return f"{group.name}: daemon {status.daemon_pid} gives each client {status.limits}"
