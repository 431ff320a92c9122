"""This module defines what a daemon answers, and how asking it can fail."""

from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import replace

from mps_agent.model.errors import AgentError
from mps_agent.model.limits import Limits
from mps_agent.model.reasons import Code, Reason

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
    """A reading is what one probe read back from a daemon."""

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
    """This is someone else's front end, which may be what holds the control pipe."""

    description: str
    pod_uid: str | None
    on_our_pipe: bool  # False if we may not read which pipe it is on
