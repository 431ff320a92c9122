"""This module tells from cgroup paths which pod and container a process is in."""

import errno
import os
import re
from pathlib import Path

from msgspec import Struct

_UID = r"[0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12}"  # a static pod's has no dashes
# cgroupfs: /kubepods/burstable/pod<uid>/<id>
# systemd:  /kubepods.slice/.../kubepods-burstable-pod<uid>.slice/cri-containerd-<id>.scope
# From a private cgroup namespace, `/..` stands for the levels that reader and process share.
_IN_POD = re.compile(
    rf"[/-]pod({_UID})(?:\.slice)?(?:[/:](?:[-a-z]+[-:])?([0-9a-f]{{64}})(?:\.scope)?)?(?=/|$)"
)


class Placement(Struct, frozen=True):
    """A placement names the pod of a process, and its container if the path shows one."""

    pod_uid: str
    container_id: str | None


def parse_placement(text: str) -> Placement | None:
    """Find the outermost pod: a container can name the cgroups below its own as it likes."""
    for line in text.split("\n"):
        if match := _IN_POD.search(line):
            return Placement(match[1].replace("_", "-"), match[2])
    return None


def container_cgroups(root: Path, pod_uid: str) -> dict[str, Path]:
    """Find the cgroup v2 directory of each of a pod's containers, by container id."""
    root = root / "unified" if (root / "unified").is_dir() else root
    if not (root / "cgroup.controllers").exists():
        raise FileNotFoundError(errno.ENOENT, f"{root} is not a cgroup v2 mount")
    found = {}
    for directory, children, _ in os.walk(root):
        at = parse_placement(directory)
        if at and at.pod_uid == pod_uid and at.container_id and "conmon" not in directory:
            leaf = Path(directory, "container")  # where crun puts the processes
            found[at.container_id] = leaf if leaf.is_dir() else Path(directory)
            children.clear()
        elif at and at.pod_uid != pod_uid:
            children.clear()
    return found


def placement_of(pid: int) -> Placement | None:
    try:
        return parse_placement(Path(f"/proc/{pid}/cgroup").read_text(errors="replace"))
    except OSError:
        return None
