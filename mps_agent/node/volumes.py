"""This module publishes a group's directory as a pod's volume, by two symlinks and no mount.

The kubelet's path points into the root, and from there to the group. The kubelet's directory
outlasts a reboot and the root does not, so after a reboot each pod passes its gate again.
"""

import contextlib
import os
import re
from pathlib import Path

from mps_agent.linux import files
from mps_agent.model.errors import UsageError
from mps_agent.model.paths import published_volumes

_TARGET = re.compile(r"([0-9a-f-]{1,64})/volumes/kubernetes\.io~csi/([-a-z0-9]{1,63})/mount")


class Volume:
    """This is one volume of one pod, known by the path that the kubelet has chosen for it."""

    def __init__(self, root: Path, kubelet_dir: Path, target: str) -> None:
        pods = f"{kubelet_dir.absolute()}/pods/"
        match = _TARGET.fullmatch(target.removeprefix(pods)) if target.startswith(pods) else None
        if not match:
            raise UsageError(
                f"{target} is no pod's volume in {pods}. Set the chart's node.kubeletDir to the "
                "kubelet's --root-dir."
            )
        self.pod_uid = match[1]
        self.target = Path(target)
        self._link = published_volumes(root) / f"{match[1]}_{match[2]}"

    @property
    def is_published(self) -> bool:
        return self.target.is_symlink() and self.target.is_dir()

    def publish(self, directory: Path) -> None:
        """Make the volume show the directory. Raises OSError."""
        self.unpublish()
        self._link.parent.mkdir(0o755, exist_ok=True)
        self._link.symlink_to(directory)
        self.target.symlink_to(self._link)

    def unpublish(self) -> None:
        """Remove the links, and nothing that they lead to. Raises OSError."""
        try:
            self.target.unlink(missing_ok=True)
        except IsADirectoryError:
            self.target.rmdir()
        self._link.unlink(missing_ok=True)


def forget_removed_pods(root: Path, kubelet_dir: Path) -> None:
    """Remove the links of pods whose directories were deleted while no driver ran."""
    for link in published_volumes(root).glob("*_*"):
        if not os.path.lexists(kubelet_dir / "pods" / link.name.partition("_")[0]):
            with contextlib.suppress(OSError):
                files.remove(link)
