"""This module says where our cgroups go, and lends those of version 1."""

import contextlib
import os
import tempfile
from pathlib import Path

from tests.testbed import parts
from tests.testbed.waiting import eventually

ROOT = Path("/sys/fs/cgroup")
PURE_V2 = (ROOT / "cgroup.controllers").exists()


def parents():
    """List where a new cgroup goes in each hierarchy. In version 1, that is below our own.

    In version 2 ours holds processes, and so can hand no controller down. We change no cgroup of
    the machine's, so it is the nearest one above that already does. `sandbox.sh` has the same rule.
    """
    rows = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    if not PURE_V2:
        own = (
            f"{ROOT}/{names.removeprefix('name=') or 'unified'}{path}" for _, names, path in rows
        )
        return [each for each in map(Path, own) if each.is_dir()]
    parent = Path(f"{ROOT}{rows[-1][2]}")
    while parent != ROOT and not hands_down_controllers(parent):
        parent = parent.parent
    return [parent]


def hands_down_controllers(cgroup):
    return {"cpu", "memory", "pids"} <= {*(cgroup / "cgroup.subtree_control").read_text().split()}


def own_cgroup(controller):
    parts.need_root()
    rows = (line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = next((path for _, names, path in rows if controller in names.split(",")), None)
    parts.need(own, f"the cgroup v1 {controller} controller")
    return Path(f"/sys/fs/cgroup/{controller}{own}")


@contextlib.contextmanager
def scratch_cgroup(controller):
    """Make a cgroup. In the end its processes go back to ours, and it is removed."""
    if controller in ("pids", "memory"):
        parts.require_confinement()
    cgroup = Path(tempfile.mkdtemp(prefix="scratch-", dir=own_cgroup(controller)))

    def removed():
        for directory, _, _ in os.walk(cgroup, topdown=False):
            for pid in Path(directory, "cgroup.procs").read_text().split():
                with contextlib.suppress(ProcessLookupError):
                    (cgroup.parent / "cgroup.procs").write_text(pid)
            with contextlib.suppress(OSError):  # One of them has just forked.
                os.rmdir(directory)
        return not cgroup.exists()

    try:
        yield cgroup
    finally:
        eventually(removed)
