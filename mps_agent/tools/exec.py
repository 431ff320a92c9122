"""What a client needs in order to join a group, handed out only while joining would work."""

from pathlib import Path

from msgspec import Struct

from mps_agent.linux.files import is_listening
from mps_agent.model.errors import AgentError
from mps_agent.model.limits import PIPE_VARIABLE, LimitRequest, Limits
from mps_agent.model.paths import PIPE_MOUNTS, GroupPaths
from mps_agent.model.status import GpuStatus
from mps_agent.rundir.gate import gate_blocker, needs_shared_shm
from mps_agent.rundir.status import read_status


class Ticket(Struct, frozen=True):
    pipe: Path
    gpu: GpuStatus
    share: Limits

    def variables(self, pipe: str | None = None) -> dict[str, str]:
        """By UUID: under MPS, a client's ordinals count the daemon's GPUs and not the host's."""
        where = {"CUDA_VISIBLE_DEVICES": str(self.gpu.uuid), PIPE_VARIABLE: pipe or str(self.pipe)}
        return where | self.share.variables()

    def docker_options(self) -> list[str]:
        return [
            f"--gpus=device={self.gpu.uuid}",
            *["--ipc=host"] * needs_shared_shm(self.gpu.driver_version),
            *(f"--mount=type=bind,src={self.pipe},dst={path},readonly" for path in PIPE_MOUNTS),
            *(f"--env={name}={value}" for name, value in self.variables(PIPE_MOUNTS[0]).items()),
        ]


def ticket(paths: GroupPaths, request: LimitRequest) -> Ticket:
    status = read_status(paths)
    asked = request.on(status.gpu.memory_mib) if status.gpu.memory_mib else Limits()
    share = asked.filled_from(status.limits)
    why = gate_blocker(paths.pipe, share) if status.gpu.uuid else status.reason
    if not why and not is_listening(paths.control_socket):  # its agent may not have noticed
        why = "no daemon listens on its socket"
    if why:
        raise AgentError(
            f"{paths.name} takes no such client now: {why}. See `mps-agent status {paths.name}`."
        )
    return Ticket(paths.pipe, status.gpu, share)
