"""Lets a new MPS pod's node choose its /dev/shm. It does no I/O.

A pod's mounts are fixed before its node, and so its driver, is known. So /dev/shm becomes a CSI
volume, and the pod's own moves aside. The CSI driver then links to that, or to the MPS server's.
"""

from mps_agent.k8s.names import DRIVER
from mps_agent.model.paths import SHM_MOUNT
from mps_agent.sources.kai import names
from mps_agent.sources.kai.sharing import flag
from mps_agent.sources.kai.webhook.patch import Json, PodPatch, is_within

ASIDE = "/run/mps-agent-own-shm"  # the kubelet sets up only volumes that something mounts
_MOUNT = {"name": names.SHM_VOLUME, "mountPath": SHM_MOUNT}
# What the runtime gives a pod that asks for nothing.
_USUAL = {"name": names.OWN_SHM_VOLUME, "emptyDir": {"medium": "Memory", "sizeLimit": "64Mi"}}


def choose_shm(patch: PodPatch, container: Json, setting: str) -> bool:
    """Edit the pod, and say whether the container had a /dev/shm of its own that it may lose."""
    asked = flag(patch.pod.metadata.annotations, names.SHARED_SHM)
    wanted = setting if asked is None else str(asked).lower()
    _undo(patch)
    own = _at_shm(container)
    if wanted == "false":
        return False
    if wanted == "true":
        _mount(patch, [container], names.SHM_ALWAYS)
    elif movable := _movable(patch, own):
        # The containers that had the same /dev/shm as this one keep sharing it.
        together = [each for each in patch.containers() if _at_shm(each) == own]
        container.setdefault("volumeMounts", []).append({"name": movable, "mountPath": ASIDE})
        _mount(patch, together, names.SHM_IF_NEEDED + movable)
    else:
        patch.warnings.append(
            "the pod's /dev/shm is no plain emptyDir and stays, so MPS needs driver 580 or later; "
            f'{names.SHARED_SHM}: "true" replaces it'
        )
        return False
    return bool(own)


def _at_shm(container: Json) -> list[Json]:
    mounts = container.get("volumeMounts", [])
    return [each for each in mounts if is_within(each.get("mountPath", ""), SHM_MOUNT)]


def _movable(patch: PodPatch, own: list[Json]) -> str | None:
    """Name the emptyDir that the CSI driver can give in place of these mounts, if one can do."""
    if not own and not patch.spec.get("hostIPC"):
        patch.put(patch.spec, "volumes", _USUAL, "volume")
        return names.OWN_SHM_VOLUME
    for volume in patch.spec.get("volumes", []):
        if "emptyDir" in volume and _is_whole(own, volume.get("name")):
            return str(volume["name"])
    return None


def _is_whole(mounts: list[Json], volume: str | None) -> bool:
    """Say whether these mounts put all of one volume at /dev/shm, and nothing else."""
    if len(mounts) != 1 or not volume or mounts[0].get("name") != volume:
        return False
    is_partial = any(mounts[0].get(key) for key in ("subPath", "subPathExpr", "readOnly"))
    return is_within(SHM_MOUNT, mounts[0]["mountPath"].rstrip("/")) and not is_partial


def _mount(patch: PodPatch, containers: list[Json], directory: str) -> None:
    source = {"driver": DRIVER, "volumeAttributes": {names.DIRECTORY_ATTRIBUTE: directory}}
    patch.put(patch.spec, "volumes", {"name": names.SHM_VOLUME, "csi": source})
    for each in containers:
        mounts = each.get("volumeMounts", [])
        others = [m for m in mounts if not is_within(m.get("mountPath", ""), SHM_MOUNT)]
        each["volumeMounts"] = [*others, _MOUNT]


def _undo(patch: PodPatch) -> None:
    """Give the pod its own /dev/shm back, since this may be our second call, or a pod's copy."""
    mounts = (m for each in patch.containers() for m in each.get("volumeMounts", []))
    own = next((m.get("name") for m in mounts if m.get("mountPath") == ASIDE), None)
    for each in patch.containers():
        kept = []
        for mount in each.get("volumeMounts", []):
            if mount == _MOUNT and own not in (None, names.OWN_SHM_VOLUME):
                kept.append(mount | {"name": own})
            elif mount.get("name") != names.SHM_VOLUME and mount.get("mountPath") != ASIDE:
                kept.append(mount)
        if "volumeMounts" in each:
            each["volumeMounts"] = kept
    for volume in (names.SHM_VOLUME, names.OWN_SHM_VOLUME):
        patch.drop(patch.spec, "volumes", volume)
