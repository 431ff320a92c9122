"""Publishes each healthy GPU as a ResourceSlice, and writes nothing while idle."""

import asyncio
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import quote

import msgspec

from mps_agent.k8s import names
from mps_agent.k8s.api import Api, ApiError, ignoring, persist
from mps_agent.k8s.nodes import Node
from mps_agent.k8s.watch import Watch
from mps_agent.model.errors import UsageError
from mps_agent.model.gpu import Gpu
from mps_agent.model.settings import ReserveSettings
from mps_agent.service.logs import FailureLog, log
from mps_agent.service.tasks import Tasks
from mps_agent.sources.dra.claims import API, GATE_CURE, MEMORY, THREADS, ResourceSlice, device_name

Json = dict[str, Any]
SLICES = f"{API}/resourceslices"
INTERVAL = 0.5
# Any GPU would do to learn whether the API server keeps a device's capacity.
_SAMPLE = Gpu(0, "GPU-sample", "Sample", 1024, None, (7, 0))


def device(gpu: Gpu) -> Json:
    """Describe a GPU. A claim that leaves out memory gets all of it, and threads then follow."""
    attributes: Json = {"uuid": {"string": gpu.uuid}, "model": {"string": gpu.name[:64]}}
    if gpu.instance:
        attributes["cardUuid"] = {"string": gpu.card_uuid}
    if gpu.compute_capability:
        attributes["computeCapability"] = {"version": "{}.{}.0".format(*gpu.compute_capability)}
    if gpu.driver_version and gpu.driver_major:
        # NVIDIA's versions, such as 550.163.01, are not the semantic versions that CEL compares.
        attributes["driver"] = {"string": gpu.driver_version[:64]}
        attributes["driverMajor"] = {"int": gpu.driver_major}
    total = f"{gpu.memory_mib}Mi"
    memory = {"default": total, "validRange": {"min": "1Mi", "step": "1Mi"}}
    threads = {"default": "0", "validRange": {"min": "0", "step": "1"}}
    return {
        "name": device_name(gpu),
        "allowMultipleAllocations": True,
        "attributes": attributes,
        "capacity": {
            MEMORY: {"value": total, "requestPolicy": memory},
            THREADS: {"value": "100", "requestPolicy": threads},
        },
    }


def slice_name(node: str, gpu: Gpu) -> str:
    """Name a slice after its content, so that one of this name needs no comparing."""
    checksum = zlib.crc32(msgspec.json.encode([node, device(gpu)]))
    return f"{_shortened(node)}-mps-{device_name(gpu)}-{checksum:08x}"


def _shortened(node: str) -> str:
    return node[:160].rstrip(".-")


class SlicePublisher:
    """The publisher keeps a slice for each healthy GPU, also when the kubelet deletes them."""

    def __init__(self, api: Api, node: str, healthy: Callable[[], Sequence[Gpu]]) -> None:
        self._api = api
        self._node = node
        self._healthy = healthy
        self._own = {"fieldSelector": f"spec.nodeName={node},spec.driver={names.DRIVER}"}
        resync = ReserveSettings.resync.default
        self._watch = Watch(
            api, SLICES, ResourceSlice, "the node's ResourceSlices", self._own, resync
        )

    def start(self, tasks: Tasks, registered: asyncio.Event) -> None:
        self._watch.start(tasks)
        tasks.keep("publishing the GPUs", lambda: self._run(registered))

    async def check_cluster(self) -> None:
        """Raise UsageError if the cluster cannot share a device. Raises ApiError too."""
        try:
            tried = await self._create(_SAMPLE, [], {"dryRun": "All"})
        except ApiError as error:
            if error.status == 404:
                raise UsageError(
                    "this cluster does not serve resource.k8s.io/v1",
                    "Use Kubernetes 1.34 or later.",
                ) from None
            raise
        if not all(each.allow_multiple_allocations for each in tried.spec.devices):
            raise UsageError(
                "the API server drops a device's capacity, so each claim would take a whole GPU",
                GATE_CURE,
            )

    async def withdraw(self) -> None:
        """Delete the node's slices. The kubelet would, but only after half a minute."""
        for each in list(self._watch.objects.values()):
            await self._delete(each.metadata.name)

    async def _run(self, registered: asyncio.Event) -> None:
        # A pod that reaches the kubelet before the driver does is tried again only after a minute.
        await registered.wait()
        failure_log = FailureLog(log, "publishing the GPUs")
        while True:
            await persist(self._converge, failure_log)
            await self._watch.changes.next(INTERVAL)

    async def _converge(self) -> None:
        wanted = {slice_name(self._node, gpu): gpu for gpu in self._healthy()}

        def published() -> set[str]:
            return {each.metadata.name for each in self._watch.objects.values()}

        if not self._watch.connected or published() == wanted.keys():
            return
        for name in published() - wanted.keys():
            await self._delete(name)
        if missing := wanted.keys() - published():
            await self.check_cluster()
            path = f"/api/v1/nodes/{quote(self._node, safe='')}"
            node = (await self._api.call("GET", path, Node)).metadata
            owner = {"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid}
            for name in sorted(missing):
                with ignoring(409):  # the watch is behind
                    await self._create(wanted[name], [owner], {})
        log.info("offering %d of the node's GPUs", len(wanted))
        await self._watch.changes.until(lambda: published() == wanted.keys(), 2)

    async def _create(self, gpu: Gpu, owners: list[Json], query: dict[str, str]) -> ResourceSlice:
        # With a pool of its own, each GPU comes and goes without touching the others.
        pool = {
            "name": f"{_shortened(self._node)}/{device_name(gpu)}",
            "generation": int(time.time()),
            "resourceSliceCount": 1,
        }
        spec = {"driver": names.DRIVER, "nodeName": self._node, "pool": pool}
        metadata = {"name": slice_name(self._node, gpu), "ownerReferences": owners}
        body = {"metadata": metadata, "spec": spec | {"devices": [device(gpu)]}}
        return await self._api.call("POST", SLICES, ResourceSlice, query, body)

    async def _delete(self, name: str) -> None:
        with ignoring(404):
            await self._api.call("DELETE", f"{SLICES}/{quote(name, safe='')}", bytes)
