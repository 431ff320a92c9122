"""This module keeps the symlink that stops a container from starting without a live daemon.

The kubelet runs a pod's gate once, but the runtime resolves mounts at every start of a container.
So tenants mount `GROUP/live-daemon-on-UUID`, which leads to `/proc/DAEMON/cwd/pipe.link` and from
there to `pipe/`. It dangles as soon as the daemon is dead, even if no agent is left.

The daemon works in the group's directory, so another process with its pid has no `pipe.link`. That
second link is absolute, which leads back out of the daemon's mount namespace: runc cannot mount
from another one.
"""

from mps_agent.linux import files
from mps_agent.model.paths import GroupPaths


def link_to_daemon(paths: GroupPaths, uuid: str, pid: int) -> None:
    """Let containers start for as long as this daemon lives. Raises OSError."""
    files.point(paths.pipe_link, str(paths.pipe))
    files.point(paths.daemon_link(uuid), f"/proc/{pid}/cwd/{paths.pipe_link.name}")
