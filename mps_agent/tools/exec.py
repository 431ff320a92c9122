"""This module hands out what a client needs to join a group, while joining would work."""

from mps_agent.inject.edits import ContainerEdits, needs_shared_shm
from mps_agent.model.errors import AgentError
from mps_agent.model.limits import LimitRequest, Limits
from mps_agent.model.paths import SHM_MOUNT, GroupPaths
from mps_agent.rundir.gate import gate_blocker
from mps_agent.rundir.status import read_status


def admit(paths: GroupPaths, request: LimitRequest) -> ContainerEdits:
    """Return the edits for a client with this share, or refuse with the reason."""
    status = read_status(paths)
    asked = request.on(status.gpu.memory_mib) if status.gpu.memory_mib else Limits()
    share = asked.filled_from(status.limits)
    why = gate_blocker(paths.pipe, share, for_tenant=False) if status.gpu.uuid else status.reason
    if why:
        raise AgentError(
            f"{paths.name} takes no such client now: {why}. See `mps-agent status {paths.name}`."
        )
    shm = SHM_MOUNT if needs_shared_shm(status.gpu.driver_version) else None
    return ContainerEdits(share.variables(), str(paths.pipe), shm, status.gpu.uuid)
