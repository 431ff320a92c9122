"""This module renders a tenant's mounts, from a hostPath or as CSI volumes. It does no I/O."""

from mps_agent.inject.edits import Mount
from mps_agent.k8s import names
from mps_agent.webhook.patch import Json, PodPatch

_PIPE_VOLUME = {"name": names.VOLUME, "csi": {"driver": names.DRIVER, "readOnly": True}}
_SHM_VOLUME = {
    "name": names.SHM_VOLUME,
    "csi": {"driver": names.DRIVER, "volumeAttributes": {names.DIRECTORY_ATTRIBUTE: "shm"}},
}
POD_SECURITY_CURE = (
    "this namespace's Pod Security level refuses the hostPath that an MPS pod gets. "
    "Ask your administrator to set the mps-agent chart's tenants.delivery to csi."
)


def group_mount(mount: Mount, csi: bool = False) -> Json:
    """Mount a directory of the pod's own group, which the kubelet resolves at each start."""
    rendered: Json = {"name": names.VOLUME, "mountPath": mount.destination}
    if not csi:
        rendered["subPathExpr"] = f"$({names.GROUP_VARIABLE})/{mount.source}"
    elif mount.source == "shm":
        rendered["name"] = names.SHM_VOLUME
    if mount.read_only:
        rendered["readOnly"] = True
    return rendered


def add_csi_volumes(patch: PodPatch, shared_shm: bool) -> None:
    patch.put(patch.spec, "volumes", _PIPE_VOLUME, "volume")
    if shared_shm:
        patch.put(patch.spec, "volumes", _SHM_VOLUME, "volume")


def has_csi_volume(patch: PodPatch) -> bool:
    return _PIPE_VOLUME in patch.spec.get("volumes", [])
