"""Tells from cgroup paths which pod, container or unit a process is in."""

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


class Owner(Struct, frozen=True):
    """What has started a process outside Kubernetes, as far as its cgroup shows."""

    unit: str | None = None  # a systemd service, or a Slurm job
    container: str | None = None  # the id, as `docker ps` shortens it


def parse_owner(text: str) -> Owner:
    if match := re.search(r"/(?:docker[-/]|libpod-)([0-9a-f]{12})[0-9a-f]{52}", text):
        return Owner(container=match[1])
    if match := re.search(r"[/_]slurm.*/job_([0-9]+)", text):  # some builds put the node first
        return Owner(f"Slurm job {match[1]}")
    # The last is the innermost, such as a user's service within that user's manager.
    services = re.findall(r"/((?!user@)[^/\n]+\.service)(?=/|$)", text, re.MULTILINE)
    return Owner(services[-1] if services else None)


def pod_cgroup(root: Path, pod_uid: str) -> Path:
    """Find a pod's cgroup v2 directory. Raises OSError."""
    root = root / "unified" if (root / "unified").is_dir() else root
    if not (root / "cgroup.controllers").exists():
        raise FileNotFoundError(errno.ENOENT, f"{root} is not a cgroup v2 mount")
    for directory, children, _ in os.walk(root):
        if at := parse_placement(directory):
            if at.pod_uid == pod_uid:
                return Path(directory)
            children.clear()
    raise FileNotFoundError(errno.ENOENT, f"{root} has no cgroup for the pod {pod_uid}")


def cgroups_of(pid: int) -> str:
    """Return a process's cgroup paths, which are empty once it has gone."""
    try:
        return Path(f"/proc/{pid}/cgroup").read_text(errors="replace")
    except OSError:
        return ""


def placement_of(pid: int) -> Placement | None:
    return parse_placement(cgroups_of(pid))
