"""Runs the canaries that `wedge.py` and `proof.py` ask for, and ends wedged servers."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from msgspec.structs import replace

from mps_agent import __version__
from mps_agent.linux.clock import clock
from mps_agent.model.codes import Code, Reason
from mps_agent.model.errors import AgentError
from mps_agent.model.gpu import Gpu
from mps_agent.model.limits import Limits
from mps_agent.model.status import GroupStatus, Proof, Verdict
from mps_agent.model.text import listing
from mps_agent.mps.canary import Outcome
from mps_agent.mps.log import ClientArrived, ClientQueued, Note
from mps_agent.mps.protocol import ACTIVE
from mps_agent.rundir.marks import KeptProof
from mps_agent.service.logs import Log
from mps_agent.service.tasks import Tasks
from mps_agent.supervisor import proof, wedge
from mps_agent.supervisor.adapters import Daemon, Mark
from mps_agent.supervisor.gpu import UsageTracker
from mps_agent.supervisor.health import Health
from mps_agent.supervisor.wedge import CanaryStep, ProbeResult

LEAST_SPARE_MIB = 600  # with less free memory, a canary could only fail, or make a tenant fail


class Canaries:
    """Looks at a daemon's server after each probe, and takes the step that is due."""

    def __init__(
        self,
        daemon: Daemon,
        gpu: Gpu,
        usage: UsageTracker,
        mark: Mark[KeptProof],
        last: GroupStatus | None,
        tasks: Tasks,
        log: Log,
        judged: Callable[[], None],
    ) -> None:
        self._daemon = daemon
        self._gpu = gpu
        self._usage = usage
        self._mark = mark
        self._tasks = tasks
        self._log = log
        self._judged = judged
        self._record = wedge.as_left(last)
        # Until the first probe, the clients that the last agent saw working count as working.
        self._probe = ProbeResult(None, holders=self._record.served)
        self._is_adopted = False
        self._canary: asyncio.Task[None] | None = None
        self._is_overdue = False
        self._is_off = False
        self._why_unproved = proof.NO_SERVER
        self._tried: int | None = None  # the last server on which a proof was tried to its end
        self._ignored = 0  # the canaries in a row that have exceeded their share on this server
        if self._kept_proof:
            self._record = replace(self._record, canary_works=True)

    @property
    def proof(self) -> Proof:
        kept = self._kept_proof
        if self._is_off and not (kept and kept.verdict == Verdict.PROVED):
            return Proof(detail=proof.TURNED_OFF)
        return kept or Proof(detail=self._why_unproved)

    @property
    def hung(self) -> frozenset[int]:
        """The clients that hang on a wedged server."""
        return self._record.stuck if self._record.hangs else frozenset()

    @property
    def verdict(self) -> Reason | None:
        """Why the canaries have shown that the GPU must take no new work."""
        if self._record.hangs and (holders := sorted(self._probe.holders)):
            kept = f"; it is kept for its clients that hold GPU memory (pid {listing(holders, 20)})"
            return Code.SERVER_WEDGED.reason(self._record.server, kept)
        if self._record.hangs:
            return Code.SERVER_WEDGED.reason(self._record.server, "", cure="The agent replaces it.")
        if self.proof.verdict == Verdict.IGNORED:
            return Code.LIMITS_IGNORED.reason(self.proof.detail)
        return None

    @property
    def suspicion(self) -> Reason | None:
        if self._is_overdue and self._record.would_convict:
            return Code.CANARY_OVERDUE.reason(self._record.server)
        return None

    def note_adoption(self) -> None:
        """Have the server tested once, since a client may have left it while no agent looked."""
        self._is_adopted = True

    def turn_off(self) -> None:
        self._is_off = True
        self.forget()

    def forget(self) -> None:
        """Forget the server, since its daemon is gone."""
        self._cancel_canary()
        self._record = wedge.observe(self._record, ProbeResult(None), clock())

    async def after_probe(self, health: Health, notes: Sequence[Note]) -> bool:
        """Take the next step. Return whether the next probe should come soon."""
        now = clock()
        self._is_off = False
        self._mark.keep(self._mark.value)  # in case its file could not be written
        probe = self._probe = self._result_of(health, notes, now)
        if probe.server != self._record.server or probe.other_users:
            self._cancel_canary()
        record = wedge.observe(self._record, probe, now)
        if self._is_adopted and probe.server:
            record = replace(wedge.doubted(record), newcomers=frozenset())
        self._record, self._is_adopted = record, False
        step = wedge.next_step(record, probe, now)
        if probe.server and step is CanaryStep.END:
            self._log.info("ending server %d, on which no client holds GPU memory", probe.server)
            with contextlib.suppress(AgentError, OSError):  # the next probe tries again
                await self._daemon.end_server(probe.server, record.served)
            return True
        if probe.server and probe.takes_a_canary and not (self._canary and not self._canary.done()):
            self._start_canary_if_due(probe.server, step is CanaryStep.RUN_CANARY, now)
        return record.in_doubt and not record.clients and now < record.left_at + wedge.IDLE_FOR

    @property
    def _kept_proof(self) -> Proof | None:
        kept = self._mark.value and self._mark.value.proof
        now = self._gpu.driver_version, __version__
        return kept if kept and (kept.driver_version, kept.agent_version) == now else None

    @property
    def _spare_mib(self) -> int | None:
        held = self._usage.last.usage.held_mib if self._usage.last.usage else None
        return None if held is None else (self._gpu.usable_mib or self._gpu.whole_mib) - held

    def _start_canary_if_due(self, server: int, for_doubt: bool, now: float) -> None:
        share, spare, reading = Limits(), self._spare_mib, self._daemon.reading
        if reading and self.proof.verdict != Verdict.PROVED and self._tried != server:
            if obstacle := proof.obstacle(self._gpu, spare):
                self._why_unproved = obstacle
            elif not self._record.hangs:
                share = proof.share_for(self._gpu, reading.in_force)
                self._why_unproved = "the canary is running"
        if share != Limits() or (for_doubt and (spare is None or spare >= LEAST_SPARE_MIB)):
            self._canary = self._tasks.once("running the canary", self._run(server, share))
            if self._record.in_doubt:
                self._record = wedge.asking(self._record, now)

    async def _run(self, server: int, share: Limits) -> None:
        def note_overdue() -> None:
            self._is_overdue = True
            self._judged()

        try:
            outcome = await self._daemon.run_canary(
                server, share, wedge.CANARY_DEADLINE, note_overdue
            )
            if outcome.exceeded_its_share is False:  # a full GPU would have refused it too
                await self._usage.sample()
        except (AgentError, OSError) as error:  # the next probe tries again
            self._why_unproved = f"the canary cannot be started: {error}"
            return
        finally:
            self._is_overdue = False
        if not outcome.hung or self._probe.takes_a_canary:  # or it had another reason to wait
            self._record = wedge.judged(self._record, outcome, clock())
            if share != Limits():
                self._note_proof(server, share, outcome)
        self._judged()

    def _note_proof(self, server: int, share: Limits, outcome: Outcome) -> None:
        verdict, detail = proof.judge(outcome, share, self._gpu)
        self._ignored = self._ignored + 1 if verdict is Verdict.IGNORED else 0
        if verdict is Verdict.PROVED and proof.obstacle(self._gpu, self._spare_mib):
            return  # it is tried again once there is room
        if 0 < self._ignored < proof.IGNORED_AFTER:
            return
        self._tried, self._why_unproved, self._ignored = server, detail, 0
        self._log.info("limits are %s: %s", verdict, detail)
        if verdict is not Verdict.UNPROVED:
            at = datetime.now(UTC)
            found = Proof(verdict.value, detail, self._gpu.driver_version, __version__, at)
            self._mark.keep(KeptProof(proof=found))

    def _result_of(self, health: Health, notes: Sequence[Note], now: float) -> ProbeResult:
        daemon = self._daemon
        server = health.servers[0] if health.servers else None
        arrivals = (note for note in notes if isinstance(note, ClientArrived | ClientQueued))
        arrived = frozenset(note.pid for note in arrivals)
        named = self._record.unlisted | arrived
        alive = frozenset(pid for pid in named if daemon.is_running(pid))
        listed = frozenset(daemon.clients)
        memory = self._usage.last.usage.mps_clients if self._usage.last.usage else {}
        return ProbeResult(
            server.pid if server else None,
            listed,
            arrived,
            alive,
            holders=self._usage.holders(listed | alive),
            measured=frozenset(pid for pid in listed | alive if memory.get(pid)),
            other_users=frozenset(() if daemon.multi_user else (q.pid for q in health.queued)),
            is_active=bool(server and server.state == ACTIVE and not health.unready),
            unready_for=now - health.unready[1] if health.unready else 0.0,
        )

    def _cancel_canary(self) -> None:
        self._ignored = 0
        if self._canary:
            self._canary.cancel()
            self._canary = None
