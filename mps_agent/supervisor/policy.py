"""From all that is known about a group to the one state and reason that people see. Pure."""

from collections.abc import Collection

from msgspec import Struct

from mps_agent.model.status import State
from mps_agent.model.text import count, listing
from mps_agent.supervisor import health
from mps_agent.supervisor.health import Health
from mps_agent.supervisor.machine import Machine, Phase

TOLERATED_BLOCKS = 3  # someone's one-off command is no news


class Orphans(Struct, frozen=True):
    """Servers that outlived their daemon, once they have been found worth keeping."""

    pids: Collection[int]
    clients: Collection[int]
    unknown: bool  # NVML could not say whether there are others

    def __str__(self) -> str:
        servers = f"server {listing(self.pids)} outlived its daemon"
        if self.clients:
            clients = f"{count(len(self.clients), 'client')} (pid {listing(sorted(self.clients))})"
            return f"{servers} and is kept for {clients}; it ends when they do"
        if self.unknown:
            return f"{servers} and is kept, because NVML cannot say whether it has clients"
        return f"{servers} and does not end on SIGKILL; look for Xid errors in `dmesg`"


def verdict(
    m: Machine, h: Health, orphans: Orphans | None, expects_server: bool, now: float
) -> tuple[State, str]:
    if m.phase is Phase.STOPPED:
        return State.STOPPED, "an operator stopped it; `mps-agent start` takes the GPU again"
    if m.phase is Phase.REAPING:
        return State.STOPPING, ""
    if m.misses or m.blocks > TOLERATED_BLOCKS:
        return State.DEGRADED, m.reason
    if not m.answered:
        return State.DOWN if m.failing or m.phase is Phase.WAITING else State.STARTING, m.reason
    if problem := health.problem(h, now):
        return State.DEGRADED, problem
    if orphans:
        return State.DEGRADED, str(orphans)
    if expects_server and not h.has_served:
        return State.STARTING, "waiting for the MPS server"
    return State.READY, ""
