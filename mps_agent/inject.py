"""The variables and mounts that make a container a group's client.

Each target renders the same value: a pod patch, an Allocate reply, a CDI spec, Docker options, or
shell exports.
"""

from collections.abc import Mapping, Sequence

from msgspec import Struct, field

from mps_agent.model.limits import PIPE_VARIABLE
from mps_agent.model.paths import DAEMON_LINK_MOUNT, PIPE_MOUNTS, SHM_MOUNT
from mps_agent.model.status import driver_major


def needs_shared_shm(driver_version: str | None) -> bool:
    """Say whether a client of this driver must have its server's /dev/shm."""
    return (driver_major(driver_version) or 580) < 580


class Mount(Struct, frozen=True):
    source: str
    destination: str
    read_only: bool


class GpuAccess(Struct, frozen=True):
    """What gives a container the GPU itself, on one platform."""

    env: Mapping[str, str] = {}
    mounts: Sequence[Mount] = ()
    nodes: Sequence[str] = ()  # device files
    cdi_devices: Sequence[str] = ()


class ContainerEdits(Struct, frozen=True):
    """All that one client needs. Directories are named as its runtime finds them."""

    share: Mapping[str, str]  # the variables that set the limits, and that tell them
    pipe: str | None  # None for a container that has several whole GPUs, and so no MPS
    shm: str | None = None  # the servers' /dev/shm, where the client must have it
    gpu_uuid: str | None = None  # None where the scheduler hands out the GPU
    access: GpuAccess = field(default_factory=GpuAccess)  # where the kubelet does
    daemon_link: str | None = None  # it dangles, and so holds the container, without a daemon

    @property
    def env(self) -> dict[str, str]:
        pipe = {PIPE_VARIABLE: PIPE_MOUNTS[0]} if self.pipe else {}
        return {**self.access.env, **pipe, **self.share}

    @property
    def mounts(self) -> list[Mount]:
        mounts = (
            [Mount(self.pipe, path, read_only=True) for path in PIPE_MOUNTS] if self.pipe else []
        )
        if self.shm:
            mounts.append(Mount(self.shm, SHM_MOUNT, read_only=False))
        if self.daemon_link:
            mounts.append(Mount(self.daemon_link, DAEMON_LINK_MOUNT, read_only=True))
        return [*mounts, *self.access.mounts]


VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
DRIVER_MOUNT = "/usr/local/nvidia"
_DEVICE_MOUNTS = "/var/run/nvidia-container-devices"
NO_GPU = GpuAccess({VISIBLE_DEVICES: "void"})  # or an image's own `all` would give it every GPU


def by_variable(names: Sequence[str]) -> GpuAccess:
    """NVIDIA's runtime reads UUIDs, or CDI names that it makes up itself, from the variable."""
    return GpuAccess({VISIBLE_DEVICES: ",".join(names)})


def by_cdi(kind: str, uuids: Sequence[str], fallback: bool) -> GpuAccess:
    """Name CDI devices. The fallback is the variable, for a runtime that silently ignores CDI.

    Where CDI works, NVIDIA's spec sets the variable to `void`, so the GPU is not added twice.
    """
    env = by_variable(uuids).env if fallback else NO_GPU.env
    return GpuAccess(env, cdi_devices=[f"{kind}={uuid}" for uuid in uuids])


def by_volume_mounts(uuids: Sequence[str]) -> GpuAccess:
    """NVIDIA's runtime reads the UUID from a mount's name, which a pod cannot write itself."""
    mounts = [Mount("/dev/null", f"{_DEVICE_MOUNTS}/{uuid}", read_only=True) for uuid in uuids]
    return GpuAccess({VISIBLE_DEVICES: _DEVICE_MOUNTS}, mounts)


def by_device_nodes(nodes: Sequence[str], driver_directory: str) -> GpuAccess:
    """Without NVIDIA's runtime, the container gets the nodes and the driver's files directly."""
    return GpuAccess(NO_GPU.env, [Mount(driver_directory, DRIVER_MOUNT, read_only=True)], nodes)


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
