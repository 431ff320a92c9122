"""What a daemon answers, where each reply ends, and how asking can fail. It does no I/O."""

from collections.abc import Collection, Sequence

from msgspec import Struct
from msgspec.structs import replace

from mps_agent.model.codes import Code, Reason
from mps_agent.model.errors import AgentError
from mps_agent.model.limits import Limits

INITIALIZING = "INITIALIZING"
ACTIVE = "ACTIVE"
FAULT = "FAULT"


class ControlError(AgentError):
    """The commands may not have been carried out."""


class NoAnswer(ControlError):
    """The daemon let the deadline pass."""


class NoDaemon(ControlError):
    """Nothing listens on the socket."""


class TurnedAway(ControlError):
    """We were not served, which says nothing against the daemon."""


class Server(Struct, frozen=True):
    pid: int
    state: str
    limits: Limits | None  # None while it is too busy to say
    clients: tuple[int, ...] = ()
    reports_faults: bool = True  # 535 has no get_server_status


class Reading(Struct, frozen=True):
    """What one probe read back from a daemon."""

    wanted: Limits
    defaults: Limits
    servers: tuple[Server, ...] = ()
    repaired: tuple[str, ...] = ()  # who had drifted, and to what
    priority: str | None = None  # for new clients
    has_memory_limits: bool = True  # whether the daemon knows the command
    # After one failed `fork`, a daemon lists the server -1 for good, and starts no other. To `kill`
    # that pid is every process, so such a daemon must never be asked to end its servers.
    cannot_fork: bool = False

    @property
    def in_force(self) -> Limits:
        """The limits that the next client gets. A live server's outrank the defaults."""
        return next((s.limits for s in self.servers if s.limits is not None), self.defaults)

    def without_clients(self, pids: Collection[int]) -> "Reading":
        servers = (
            replace(server, clients=tuple(pid for pid in server.clients if pid not in pids))
            for server in self.servers
        )
        return replace(self, servers=tuple(servers)) if pids else self

    @property
    def mismatch(self) -> Reason | None:
        found = [("the daemon", self.defaults), *(("the server", s.limits) for s in self.servers)]
        for who, limits in found:
            if limits is not None and limits != self.wanted:
                return Code.LIMIT_MISMATCH.reason(who, limits, self.wanted)
        return None


class FrontEnd(Struct, frozen=True):
    """Someone else's front end, which may be what holds the control pipe."""

    description: str
    pod_uid: str | None
    on_our_pipe: bool  # False if we may not read which pipe it is on


FIRST_NUMBER = 900_000_000  # far above any pid, and within an int
NUMBERS = 99_000_000


class Framing(Struct, frozen=True):
    """One way to make the daemon repeat a number.

    The front end exits 0 whether a command worked, failed or never arrived, and its replies have no
    delimiter. So around each command goes one whose reply repeats a number of our choosing, which
    both frames the reply and proves delivery.
    """

    command: str
    reply: str

    def batch(self, commands: Sequence[str], first: int) -> str:
        """Return the front end's input, whose markers count up from `first`."""
        markers = [self.command.format(first + n) for n in range(len(commands) + 1)]
        lines = [line for pair in zip(markers, commands, strict=False) for line in pair]
        return "\n".join([*lines, markers[-1], ""])

    def replies(self, output: str, commands: int, first: int) -> list[str] | None:
        """Return the text between consecutive markers, or None unless every marker came back."""
        parts = []
        for number in range(first, first + commands + 1):
            part, marker, output = output.partition(self.reply.format(number))
            if not marker:
                return None
            parts.append(part.strip())
        return parts[1:]


# Every daemon must answer a question about a server that does not exist. Its echo of an unknown
# word is known only up to driver 555, and so is the second choice.
FRAMINGS = (
    Framing("get_client_list {}", "Server {} not found"),
    Framing("agent-mark-{}", 'Unknown command "agent-mark-{}"'),
)
# What markers leave in the daemon's log.
NOISE = r'Server 9[0-9]{8} not found|(?:Cmd: ?|Unknown command ")agent-mark-.*'
