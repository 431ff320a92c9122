"""Keeps the /dev/shm that one GPU's servers share with its tenants, before driver 580.

It is on a tmpfs of limited size, so nothing has to be deleted while a tenant runs. A reservation
has one GPU, and shares its own /dev/shm. A node agent has several, so each of its daemons runs in a
mount namespace with that GPU's directory at /dev/shm.
"""

import contextlib
import os
from pathlib import Path

from mps_agent.linux import files
from mps_agent.model.errors import UsageError
from mps_agent.model.paths import SHM_MOUNT

_SERVERS_PREFIX = "cuda.shm."  # as libcuda names what it shares
# Tenants can talk to the daemon, so it does not inherit the agent's rights over other containers.
WITHOUT_MOUNT_RIGHTS = ("setpriv", "--bounding-set=-sys_admin,-sys_ptrace,-setpcap")


def mounting(shm: Path) -> tuple[str, ...]:
    """Return the words that start a command with this directory as its /dev/shm."""
    script = f'mount -n --bind "$0" {SHM_MOUNT} && exec "$@"'
    return "unshare", "--mount", "--propagation=slave", "sh", "-c", script, str(shm)


def provide(shm: Path) -> None:
    """Make a GPU's directory under a node agent, if it is missing. Raises OSError or UsageError."""
    if os.path.lexists(shm):
        return
    if not shm.parent.is_mount():
        raise UsageError(
            f"tenants need their server's /dev/shm, but {shm.parent} has no tmpfs to hold it",
            "Mount one there, as the chart does, or set --shared-shm to false.",
        )
    # Pods from version 0.3 have this one for all GPUs, and their daemons must keep it for them.
    if (node_wide := shm.parent.with_name(".shm")).is_dir():
        shm.symlink_to(node_wide)
    else:
        make_own(shm)


def make_own(shm: Path) -> None:
    """Make a GPU's directory, in place of a link to the one that all GPUs had."""
    shm.unlink(missing_ok=True)
    shm.mkdir()
    shm.chmod(0o1777)


def left_by_tenants(shm: Path) -> list[str]:
    return [name for name in os.listdir(shm) if not name.startswith(_SERVERS_PREFIX)]


def remove_older(shm: Path, than_ns: int) -> None:
    """Remove what tenants left before this time. The next tenant may start meanwhile."""
    for name in left_by_tenants(shm):
        with contextlib.suppress(FileNotFoundError):
            if (shm / name).lstat().st_ctime_ns < than_ns:
                files.remove(shm / name)
