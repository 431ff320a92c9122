"""These checks must pass before a driver is trusted."""

from mps_agent.linux.clock import clock
from mps_agent.linux.procfs import identify
from mps_agent.model.errors import AgentError
from mps_agent.model.limits import Limits
from mps_agent.model.status import GroupStatus
from mps_agent.rundir.status import read_status
from mps_agent.tools.verify.scratch import CEILING, PLENTY_MIB, Client, ScratchGroup

Outcome = tuple[bool, str]
LARGEST_CONTEXT_MIB = 600  # the most that a context may take of a limit; 25 to 100 is usual
SMALL = Limits(1000, 20)
LARGE = Limits(2000, 40)


def is_capped(got_mib: int, limits: Limits) -> bool:
    return 0 <= (limits.memory_mib or 0) - got_mib <= LARGEST_CONTEXT_MIB


def memory_outcome(got_mib: int, limits: Limits = CEILING) -> Outcome:
    how = "out of memory at" if got_mib < PLENTY_MIB else "no out-of-memory at"
    return is_capped(got_mib, limits), f"{how} {got_mib} MiB, limit {limits.memory_mib}"


def _together(*outcomes: Outcome) -> Outcome:
    return all(held for held, _ in outcomes), "; ".join(text for _, text in outcomes)


class Checks:
    """Each method is one check, and returns whether it passed and the figures."""

    def __init__(self, scratch: ScratchGroup) -> None:
        self._scratch = scratch

    def start(self) -> Outcome:
        status = self._scratch.start_agent()
        return status.limits == CEILING, f"a server runs, and reads back {status.limits}"

    def memory_cap(self) -> Outcome:
        return memory_outcome(self._scratch.fill())

    def raised_variable(self) -> Outcome:
        """A client cannot ask its way past the ceiling."""
        return memory_outcome(self._scratch.fill(Limits(2 * PLENTY_MIB).variables()))

    def sm_count(self) -> Outcome:
        with self._scratch.client() as client:
            return self._sm_outcome(client.sms, CEILING)

    def unequal_clients(self) -> Outcome:
        scratch = self._scratch
        with scratch.client(SMALL.variables()) as small, scratch.client(LARGE.variables()) as large:
            return _together(self._gets(small, SMALL), self._gets(large, LARGE))

    def live_lower(self) -> Outcome:
        return self._live_change(CEILING, SMALL)

    def live_raise(self) -> Outcome:
        """The server starts with the lower limits, which stay in its environment."""
        return self._live_change(SMALL, CEILING)

    def live_from_none(self) -> Outcome:
        """A server starts without limits, gets some and loses them, as tenants come and go."""
        scratch = self._scratch
        server = scratch.start_agent(Limits()).servers[0].pid
        with scratch.client():
            scratch.change_limits(SMALL)
            with scratch.client() as client:
                limited = self._gets(client, SMALL)
            after = scratch.change_limits(Limits()).servers[0].pid
            got = scratch.fill()
        if after != server:
            return False, f"server {server} was replaced by {after}"
        return _together(
            limited, (got >= PLENTY_MIB, f"without the limit, a client gets {got} MiB")
        )

    def accounting(self) -> Outcome:
        def seen(status: GroupStatus) -> int:
            return sum(c.memory_mib or 0 for c in status.clients if c.pid == client.pid)

        with self._scratch.client() as client:
            held = client.fill(1024)
            try:
                shown = seen(self._scratch.ready(lambda status: seen(status) >= held))
            except AgentError:
                shown = seen(read_status(self._scratch.paths))
        cure = "" if shown else "; in a container, this needs the host's PID namespace"
        passed = 0 <= shown - held <= LARGEST_CONTEXT_MIB
        return passed, f"a client holds {held} MiB, and status shows {shown}{cure}"

    def recovery(self) -> Outcome:
        began = clock()
        self._scratch.kill_daemon()
        self._scratch.ready()
        seconds = clock() - began
        passed, text = memory_outcome(self._scratch.fill())
        return passed, f"ready {seconds:.1f} s after the daemon's death; then {text}"

    def reaping(self) -> Outcome:
        status = self._scratch.ready()
        daemon = identify(status.daemon_pid or 0)
        server = identify(status.servers[0].pid)
        if not (daemon and server):
            raise AgentError("the daemon or its server was gone before the stop")
        began = clock()
        self._scratch.stop_agent()
        left = [process.pid for process in (daemon, server) if process.is_running()]
        return not left, f"left after {clock() - began:.1f} s: {left or 'nothing'}"

    def _live_change(self, old: Limits, new: Limits) -> Outcome:
        """Change the limits of a server that has a client, as a tenant's coming or going does."""
        scratch = self._scratch
        server = scratch.start_agent(old).servers[0].pid
        with scratch.client() as running:
            after = scratch.change_limits(new).servers[0].pid
            with scratch.client() as client:
                outcome = self._gets(client, new)
            kept, text = memory_outcome(running.fill(PLENTY_MIB), old)
        if after != server:
            return False, f"server {server} was replaced by {after}"
        return _together(outcome, (kept, f"the client from before: {text}"))

    def _gets(self, client: Client, limits: Limits) -> Outcome:
        memory = memory_outcome(client.fill(PLENTY_MIB), limits)
        return _together(memory, self._sm_outcome(client.sms, limits))

    def _sm_outcome(self, sms: int, limits: Limits) -> Outcome:
        """Compare a count of SMs with a limit. The driver rounds to whole groups of SMs."""
        total = self._scratch.sms
        percent = limits.thread_percentage or 100
        close = abs(sms - total * percent / 100) <= max(2, total * 0.07)
        return close, f"{sms} of {total} SMs, limit {percent}%"
