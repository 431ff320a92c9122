"""Finds which of NVIDIA's device files a process can open, and closes some to it.

CUDA and NVML count only the GPUs whose file they can open.
"""

import ctypes
import os
import re
from collections.abc import Iterable
from pathlib import Path

from mps_agent.linux import syscalls

CAPABILITIES = Path("/proc/driver/nvidia/capabilities")
MIG_NODES = Path("/dev/nvidia-caps")
_CLONE_NEWNS = 0x20000
_CLONE_NEWUSER = 0x10000000
_MS_NODEV = 0x4
_MS_NOSUID = 0x2
_MS_NOEXEC = 0x8
_MS_REMOUNT = 0x20
_MS_BIND = 0x1000
_MS_REC = 0x4000
_MS_SLAVE = 0x80000


def node(minor: int) -> str:
    return f"/dev/nvidia{minor}"


def minor_of(path: str) -> int | None:
    """Return the N of /dev/nvidiaN, or None for any other text."""
    match = re.fullmatch(r"/dev/nvidia([0-9]{1,3})", path)
    return int(match[1]) if match else None


def gpu_nodes() -> dict[int, bool]:
    """Say for each GPU's minor number whether this process may open its file.

    No file is opened, since that would wake a GPU that is stopped for a reset. `access` honours
    device cgroups, but not mount options.
    """
    return {
        minor: os.access(path, os.R_OK | os.W_OK) and not os.statvfs(path).f_flag & os.ST_NODEV
        for path in Path("/dev").glob("nvidia*")
        if (minor := minor_of(str(path))) is not None
    }


def hide(minors: Iterable[int]) -> None:
    """Close these GPUs to this process and its children, in a mount namespace of their own.

    The process must have one thread. This raises OSError.
    """
    uid = os.geteuid()
    gid = os.getegid()
    if uid == 0:
        syscalls.call("unshare", _CLONE_NEWNS)
    else:
        syscalls.call("unshare", _CLONE_NEWNS | _CLONE_NEWUSER)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    _mount(None, "/dev", _MS_REC | _MS_SLAVE)  # or the host would lose those GPUs too
    for path in map(node, minors):
        _mount(path, path, _MS_BIND)
        # A user namespace may not drop a restriction that /dev has, so all are given.
        _mount(None, path, _MS_REMOUNT | _MS_BIND | _MS_NODEV | _MS_NOSUID | _MS_NOEXEC)


def _mount(source: str | None, target: str, flags: int) -> None:
    syscalls.call(
        "mount", source and source.encode(), target.encode(), None, ctypes.c_ulong(flags), None
    )


def mig_nodes(minor: int, gpu_instance: int, compute_instance: int) -> list[str]:
    """Return the two device files that give access to a MIG instance. Raises OSError."""
    instance = CAPABILITIES / f"gpu{minor}/mig/gi{gpu_instance}"
    files = instance / "access", instance / f"ci{compute_instance}/access"
    return [node for each in files for node in _nodes_named_in(each)]


def closed_mig_nodes() -> set[str]:
    """Return the device files of MIG instances that this process cannot open. Raises OSError."""
    files = CAPABILITIES.glob("gpu*/mig/gi*/**/access")
    return {n for each in files for n in _nodes_named_in(each) if not os.access(n, os.R_OK)}


def _nodes_named_in(access: Path) -> list[str]:
    minors = re.findall(r"^DeviceFileMinor: *([0-9]+)", access.read_text(), re.MULTILINE)
    return [f"{MIG_NODES}/nvidia-cap{each}" for each in minors]
