"""This module renders `ContainerEdits` as a CDI spec, a process's variables or Docker options."""

from collections.abc import Mapping

from mps_agent.inject.edits import ContainerEdits
from mps_agent.model.limits import PIPE_VARIABLE
from mps_agent.model.paths import SHM_MOUNT

CDI_VERSION = "0.5.0"  # the first that lets a name begin with a digit


def cdi_spec(kind: str, devices: Mapping[str, ContainerEdits]) -> dict[str, object]:
    """Return a spec. Other vendors' CDI devices cannot be part of one, and are named beside it."""
    listed = [{"name": name, "containerEdits": _edits(edits)} for name, edits in devices.items()]
    return {"cdiVersion": CDI_VERSION, "kind": kind, "devices": listed}


def _edits(edits: ContainerEdits) -> dict[str, object]:
    mounts = [
        {
            "hostPath": mount.source,
            "containerPath": mount.destination,
            "options": ["bind", "nosuid", "ro" if mount.read_only else "rw"],
        }
        for mount in edits.mounts
    ]
    return {
        "env": [f"{name}={text}" for name, text in edits.env.items()],
        "mounts": mounts,
        "deviceNodes": [{"path": node, "permissions": "rw"} for node in edits.access.nodes],
    }


def _gpu(edits: ContainerEdits, only_gpu: bool) -> dict[str, str]:
    """Name the GPU as 0 if the client can open no other, since vLLM before 0.24 needs a number.

    Among several GPUs no number is safe. Under MPS it counts the daemon's GPUs, but for NVML, and
    for a client that finds no daemon, it counts the host's.
    """
    return {"CUDA_VISIBLE_DEVICES": "0" if only_gpu else str(edits.gpu_uuid)}


def process_env(edits: ContainerEdits, only_gpu: bool) -> dict[str, str]:
    """Return the variables of a process that has no mounts, and so uses the pipe in place."""
    for_containers = {"NVIDIA_VISIBLE_DEVICES": str(edits.gpu_uuid)}  # their runtime sees all GPUs
    return _gpu(edits, only_gpu) | for_containers | edits.env | {PIPE_VARIABLE: str(edits.pipe)}


def docker_options(edits: ContainerEdits) -> list[str]:
    options = [f"--gpus=device={edits.gpu_uuid}"]
    for mount in edits.mounts:
        if mount.destination == SHM_MOUNT:
            options.append("--ipc=host")
        else:
            options.append(f"--mount=type=bind,src={mount.source},dst={mount.destination},readonly")
    env = _gpu(edits, only_gpu=True) | edits.env
    return options + [f"--env={name}={text}" for name, text in env.items()]
