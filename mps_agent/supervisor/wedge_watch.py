"""This module carries out what `wedge.py` decides: it runs canaries, and replaces servers."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Sequence

from msgspec.structs import replace

from mps_agent.linux.clock import clock
from mps_agent.model.errors import AgentError
from mps_agent.model.reasons import Code, Reason
from mps_agent.model.status import GroupStatus
from mps_agent.model.text import listing
from mps_agent.mps.log import ClientArrived, ClientQueued, ExitRefused, Note
from mps_agent.mps.protocol import ACTIVE
from mps_agent.service.logs import Log
from mps_agent.service.tasks import Tasks
from mps_agent.supervisor import wedge
from mps_agent.supervisor.adapters import Daemon
from mps_agent.supervisor.health import Health
from mps_agent.supervisor.wedge import ProbeResult, Step

# This gives those of some clients that hold GPU memory, with any that only NVML knows of.
Holders = Callable[[Collection[int]], frozenset[int]]


class WedgeWatch:
    """The watch looks at a daemon's server after each probe, and takes the step that is due."""

    def __init__(
        self,
        daemon: Daemon,
        holders: Holders,
        last: GroupStatus | None,
        tasks: Tasks,
        log: Log,
        judged: Callable[[], None],
    ) -> None:
        self._daemon = daemon
        self._holders = holders
        self._tasks = tasks
        self._log = log
        self._judged = judged
        self._watch = wedge.as_left(last)
        # Until the first probe, the clients that the last agent saw working count as working.
        self._look = ProbeResult(None, holders=self._watch.served)
        self._is_adopted = False
        self._canary: asyncio.Task[None] | None = None

    @property
    def hung(self) -> frozenset[int]:
        """The clients that hang on a wedged server. A newcomer is given a moment first."""
        watch = self._watch
        stuck = watch.clients - watch.served - frozenset(watch.connecting)
        return stuck if watch.wedged else frozenset()

    @property
    def problem(self) -> Reason | None:
        if not self._watch.wedged:
            return None
        if holders := sorted(self._look.holders):
            kept = f"; it is kept for its clients that hold GPU memory (pid {listing(holders, 20)})"
            return Code.SERVER_WEDGED.reason(self._watch.server, kept)
        return Code.SERVER_WEDGED.reason(self._watch.server, "", cure="The agent replaces it.")

    def note_adoption(self) -> None:
        """Have the server tested once, since a client may have left it while no agent looked."""
        self._is_adopted = True

    def forget(self) -> None:
        """Forget the server, since its daemon is gone or the watch is turned off."""
        self._cancel_canary()
        self._watch = wedge.observe(self._watch, ProbeResult(None), clock())

    async def after_probe(self, health: Health, notes: Sequence[Note]) -> bool:
        """Take the next step. Return whether the next probe should come soon."""
        now = clock()
        look = self._look = self._look_at(health, notes, now)
        if look.server != self._watch.server:
            self._cancel_canary()
        watch = wedge.observe(self._watch, look, now)
        if self._is_adopted and look.server:
            watch = replace(watch, in_doubt=True)
        self._watch, self._is_adopted = watch, False
        step = wedge.next_step(watch, look, now)
        if step is Step.RUN_CANARY and self._canary and not self._canary.done():
            step = None
        if step and look.server:
            with contextlib.suppress(AgentError, OSError):  # the next probe tries again
                await self._take(step, look.server)
                self._watch = wedge.began(self._watch, step, now)
        is_replacing = look.is_active and not look.holders and wedge.is_to_be_replaced(watch, now)
        return is_replacing or step is Step.END

    def _look_at(self, health: Health, notes: Sequence[Note], now: float) -> ProbeResult:
        daemon = self._daemon
        server = health.servers[0] if health.servers else None
        queued = frozenset(note.pid for note in notes if isinstance(note, ClientQueued))
        arrived = queued.union(note.pid for note in notes if isinstance(note, ClientArrived))
        named = self._watch.unlisted | arrived
        alive = frozenset(pid for pid in named if daemon.is_running(pid))
        listed = frozenset(daemon.clients)
        return ProbeResult(
            server.pid if server else None,
            listed,
            arrived,
            queued,
            alive,
            holders=self._holders(listed | alive),
            other_users=frozenset(() if daemon.multi_user else (q.pid for q in health.queued)),
            refused_to_exit=any(isinstance(note, ExitRefused) for note in notes),
            is_active=bool(server and server.state == ACTIVE and not health.unready),
            unready_for=now - health.unready[1] if health.unready else 0.0,
        )

    async def _take(self, step: Step, server: int) -> None:
        if step is Step.ASK_TO_EXIT:
            self._log.info("replacing server %d, since its last client has left", server)
            await self._daemon.shut_down_server(server)
        elif step is Step.END:
            self._log.info("ending server %d, on which no client holds GPU memory", server)
            await self._daemon.end_server(server, self._watch.served)
        else:
            self._canary = self._tasks.once("running the canary", self._run_canary(server))

    async def _run_canary(self, server: int) -> None:
        try:
            hung = await self._daemon.canary_hangs(server, wedge.CANARY_DEADLINE)
            try_again = hung and (self._look.other_users or not self._look.is_active)
        except (AgentError, OSError):
            try_again = True
        if try_again:  # it could not be started, or had another reason to wait
            self._watch = replace(self._watch, in_doubt=True)
            return
        was_wedged = self._watch.wedged
        self._watch = wedge.judged(self._watch, hung, clock())
        if self._watch.wedged != was_wedged:
            self._judged()

    def _cancel_canary(self) -> None:
        if self._canary:
            self._canary.cancel()
            self._canary = None
