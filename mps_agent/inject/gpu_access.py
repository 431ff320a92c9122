"""This module says how a container gets the GPU itself, which differs by platform."""

from collections.abc import Sequence

from mps_agent.inject.edits import GpuAccess, Mount

VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
DRIVER_MOUNT = "/usr/local/nvidia"
_DEVICE_MOUNTS = "/var/run/nvidia-container-devices"
NO_GPU = GpuAccess({VISIBLE_DEVICES: "void"})  # or an image's own `all` would give it every GPU


def by_variable(name: str) -> GpuAccess:
    """NVIDIA's runtime reads a UUID, or a CDI name that it makes up itself, from the variable."""
    return GpuAccess({VISIBLE_DEVICES: name})


def by_cdi(kind: str, uuid: str, fallback: bool) -> GpuAccess:
    """Name a CDI device. The fallback is the variable, for a runtime that silently ignores CDI.

    Where CDI works, NVIDIA's spec sets the variable to `void`, so the GPU is not added twice.
    """
    env = {VISIBLE_DEVICES: uuid} if fallback else NO_GPU.env
    return GpuAccess(env, cdi_devices=[f"{kind}={uuid}"])


def by_volume_mounts(uuid: str) -> GpuAccess:
    """NVIDIA's runtime reads the UUID from a mount's name, which a pod cannot write itself."""
    mount = Mount("/dev/null", f"{_DEVICE_MOUNTS}/{uuid}", read_only=True)
    return GpuAccess({VISIBLE_DEVICES: _DEVICE_MOUNTS}, [mount])


def by_device_nodes(nodes: Sequence[str], driver_directory: str) -> GpuAccess:
    """Without NVIDIA's runtime, the container gets the nodes and the driver's files directly."""
    return GpuAccess(NO_GPU.env, [Mount(driver_directory, DRIVER_MOUNT, read_only=True)], nodes)
