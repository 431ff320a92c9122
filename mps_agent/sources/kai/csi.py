"""The node service is the CSI driver of tenants' inline volumes, and publishing is their gate.

Any pod can write such a volume, with any attributes. So the pod's UID comes from the kubelet's
path, and its group and share from the API server, where only the webhook can write the stamps.
"""

import asyncio
import contextlib
import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import grpc

from mps_agent import __version__
from mps_agent.inject import needs_shared_shm
from mps_agent.k8s.api import Api
from mps_agent.k8s.kubelet import Context, Registration, constant, service, unary
from mps_agent.k8s.names import DRIVER
from mps_agent.k8s.pod import Pod
from mps_agent.k8s.protos import csi_pb2 as csi
from mps_agent.linux import files
from mps_agent.linux.clock import clock
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.limits import Limits
from mps_agent.model.paths import GroupPaths, published_volumes
from mps_agent.model.settings import NodeSettings
from mps_agent.model.text import plain
from mps_agent.rundir.gate import gate_blocker
from mps_agent.rundir.status import read_status
from mps_agent.service.logs import log
from mps_agent.sources.kai import names
from mps_agent.sources.kai.sharing import gpu_container, groups_of

_TARGET = re.compile(r"([0-9a-f-]{1,64})/volumes/kubernetes\.io~csi/([-a-z0-9]{1,63})/mount")
_SHM = re.compile(rf"{names.SHM_ALWAYS}|{names.SHM_IF_NEEDED}(?P<own>[-a-z0-9]{{1,63}})")


class TenantVolume:
    """One volume of one pod, known by the path that the kubelet has chosen for it.

    A group's directory is published by two symlinks and no mount. The kubelet's path points into
    the root, and from there to the group. The kubelet's directory outlasts a reboot and the root
    does not, so after a reboot each pod passes its gate again.
    """

    def __init__(self, root: Path, kubelet_dir: Path, target: str) -> None:
        pods = f"{kubelet_dir.absolute()}/pods/"
        match = _TARGET.fullmatch(target.removeprefix(pods)) if target.startswith(pods) else None
        if not match:
            raise UsageError(
                f"{target} is no pod's volume in {pods}",
                "Set the chart's node.kubeletDir to the kubelet's --root-dir.",
            )
        self.pod_uid = match[1]
        self.target = Path(target)
        self._link = published_volumes(root) / f"{match[1]}_{match[2]}"

    @property
    def is_published(self) -> bool:
        # Not followed to the end: that leads through the node's /proc, which this pod cannot see.
        return self.target.is_symlink() and self._link.is_symlink()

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


# Only a refusal shows in `kubectl describe pod`, so the first comes soon. Later calls wait longer,
# since the kubelet's pause doubles with each refusal.
FIRST_WAIT = 3.0
LATER_WAIT = 20.0
POLL_INTERVAL = 0.02
MAX_WAITING = 8  # for each group, so that one GPU's pods cannot use up the connections


class CsiDriver:
    """The driver gives a tenant its group's `pipe/` or /dev/shm, once it would get its share."""

    def __init__(self, api: Api, settings: NodeSettings, node: str) -> None:
        self._api = api
        self._settings = settings
        self._refusals: dict[str, str] = {}  # the last one of each volume, by its path
        self._waiting: Counter[str] = Counter()  # the calls that wait, by group
        identity = {
            "GetPluginInfo": constant(
                csi.GetPluginInfoResponse(name=DRIVER, vendor_version=__version__)
            ),
            "GetPluginCapabilities": constant(),
            "Probe": constant(),
        }
        methods = {
            "NodeGetInfo": constant(csi.NodeGetInfoResponse(node_id=node)),
            "NodeGetCapabilities": constant(),
            "NodePublishVolume": unary(self._publish, csi.NodePublishVolumeRequest),
            "NodeUnpublishVolume": unary(self._unpublish, csi.NodeUnpublishVolumeRequest),
        }
        services = [service("csi.v1.Identity", identity), service("csi.v1.Node", methods)]
        self.registration = Registration(settings.kubelet_dir, "CSIPlugin", "1.0.0", services)
        if not (pods := settings.kubelet_dir / "pods").is_dir():
            raise UsageError(f"there is no {pods}", "Check --kubelet-dir.")
        forget_removed_pods(settings.root, settings.kubelet_dir)

    async def _publish(self, request: csi.NodePublishVolumeRequest, context: Context) -> None:
        try:
            volume = TenantVolume(
                self._settings.root, self._settings.kubelet_dir, request.target_path
            )
            # A kubelet that restarts asks again, and a running pod must not wait for MPS then.
            if not volume.is_published:
                await self._pass_gate_and_publish(volume, request)
        except (AgentError, OSError) as error:
            why = plain(str(error))
            if self._refusals.get(request.target_path) != why:
                log.warning("holding a pod: %s", why)
            self._refusals[request.target_path] = why
            # With this code, the kubelet unpublishes the volume in the end, whatever came of it.
            await context.abort(grpc.StatusCode.UNAVAILABLE, f"mps-agent: {why}")
        self._refusals.pop(request.target_path, None)

    async def _pass_gate_and_publish(
        self, volume: TenantVolume, request: csi.NodePublishVolumeRequest
    ) -> None:
        shm = _SHM.fullmatch(request.volume_context.get(names.DIRECTORY_ATTRIBUTE, ""))
        if not (shm or request.readonly):
            raise UsageError("the volume must be readOnly", "Leave it to the webhook to add it.")
        pod = await self._pod(volume.pod_uid, request.volume_context)
        group, share = _group_and_share(pod, self._settings.group_label)
        paths = GroupPaths(self._settings.root, group)
        given = pod.metadata.annotations.get(names.GPU_STAMP)
        patience = LATER_WAIT if request.target_path in self._refusals else FIRST_WAIT
        deadline = clock() + (patience if self._waiting[group] < MAX_WAITING else 0)
        self._waiting[group] += 1
        try:
            uid = pod.uid_of(gpu_container(pod))
            while why := gate_blocker(paths.pipe, share, gpu_uuid=given, uid=uid):
                if clock() >= deadline:
                    raise AgentError(f"pod {pod} waits for group {group}: {why}")
                await asyncio.sleep(POLL_INTERVAL)
        finally:
            self._waiting -= Counter([group])
        gpu = read_status(paths).gpu
        if not gpu.uuid:
            raise AgentError(f"pod {pod} waits for group {group}: its GPU is unknown")
        if not shm:
            volume.publish(paths.daemon_link(gpu.uuid))
        elif shm["own"] and not needs_shared_shm(gpu.driver_version):
            kubelet_dir = str(self._settings.kubelet_dir.absolute())
            volume.publish(Path(names.empty_dir(kubelet_dir, volume.pod_uid, shm["own"])))
        else:  # a reservation from version 0.3 has its /dev/shm in the group's directory
            has_link = paths.shm_link.is_symlink()
            volume.publish(paths.shm_link if has_link else paths.directory / "shm")

    async def _pod(self, uid: str, context: Mapping[str, str]) -> Pod:
        namespace = context.get("csi.storage.k8s.io/pod.namespace", "")
        name = context.get("csi.storage.k8s.io/pod.name", "")
        if not (namespace and name):
            raise AgentError(f"the CSIDriver {DRIVER} is missing", "Install the chart again.")
        pod = await self._api.get_pod(namespace, name)
        if pod is None or pod.metadata.uid != uid:
            raise AgentError(f"pod {namespace}/{name} is gone, or has been replaced.")
        return pod

    async def _unpublish(self, request: csi.NodeUnpublishVolumeRequest, context: Context) -> None:
        self._refusals.pop(request.target_path, None)
        try:
            TenantVolume(
                self._settings.root, self._settings.kubelet_dir, request.target_path
            ).unpublish()
        except UsageError:
            pass  # it was never published, and its pod must be able to end
        except OSError as error:
            await context.abort(grpc.StatusCode.INTERNAL, f"mps-agent: {error}")


def _group_and_share(pod: Pod, group_label: str) -> tuple[str, Limits]:
    """Return the group and the share that the webhook has stamped on a pod, or refuse."""
    annotations = pod.metadata.annotations
    group = annotations.get(names.GROUP_STAMP)
    memory = annotations.get(names.MEMORY_STAMP)
    if not (group and memory and group in groups_of(pod.metadata.labels, group_label)):
        raise UsageError(
            f"pod {pod} has no MPS share: it was not bound by KAI through mps-agent's webhook",
            'Create it again with mps: "true", and without a volume of its own for MPS.',
        )
    return group, Limits.from_variables(memory, annotations.get(names.THREADS_STAMP))
