"""This module renders `ContainerEdits` as a process's variables, or as Docker options."""

from mps_agent.inject.edits import ContainerEdits
from mps_agent.model.limits import PIPE_VARIABLE
from mps_agent.model.paths import SHM_MOUNT


def _gpu(edits: ContainerEdits) -> dict[str, str]:
    # By UUID: under MPS, a client's ordinals count the daemon's GPUs and not the host's.
    return {"CUDA_VISIBLE_DEVICES": str(edits.gpu_uuid)}


def process_env(edits: ContainerEdits) -> dict[str, str]:
    """Return the variables of a process that has no mounts, and so uses the pipe in place."""
    return _gpu(edits) | edits.env | {PIPE_VARIABLE: edits.pipe}


def docker_options(edits: ContainerEdits) -> list[str]:
    options = [f"--gpus=device={edits.gpu_uuid}"]
    for mount in edits.mounts:
        if mount.destination == SHM_MOUNT:
            options.append("--ipc=host")
        else:
            options.append(f"--mount=type=bind,src={mount.source},dst={mount.destination},readonly")
    return options + [f"--env={name}={text}" for name, text in (_gpu(edits) | edits.env).items()]
