"""This module reads what the webhook needs from the API server."""

from urllib.parse import quote

from mps_agent.k8s.api import Api, pod_path
from mps_agent.k8s.nodes import Node
from mps_agent.k8s.pod import Pod
from mps_agent.model.errors import UsageError
from mps_agent.model.settings import WebhookSettings
from mps_agent.sources.kai import names
from mps_agent.sources.kai.sharing import gpu_memory, whole_number


class Lookup:
    def __init__(self, api: Api, settings: WebhookSettings) -> None:
        self._api = api
        self._settings = settings

    async def reservation(self, group: str) -> Pod | None:
        """Read a group's reservation afresh: a namesake may have had another GPU a moment ago."""
        namespace = self._settings.kai_namespace
        label = self._settings.group_label
        path = pod_path(namespace)
        selector = f"{label}={group}"
        # A fresh list would make etcd read every reservation, so the cache supplies the name.
        cached = await self._api.list_pods(path, labelSelector=selector, resourceVersion="0")
        for each in cached.items:
            pod = await self._api.get_pod(namespace, each.metadata.name)
            if pod and not pod.deleted and pod.metadata.labels.get(label) == group:
                return pod
        fresh = await self._api.list_pods(path, labelSelector=selector)
        return next((pod for pod in fresh.items if not pod.deleted), None)

    async def gpu_memory(self, group: str) -> int:
        """Return the GPU's MiB. A reservation that is not ours does not say, but its node may."""
        pod = await self.reservation(group)
        if pod is None:
            raise UsageError(f"group {group} has no reservation pod", "KAI will try again.")
        if total := gpu_memory(pod):
            return total
        if total := whole_number(await self.node_labels(pod.spec.node_name), names.NODE_GPU_MEMORY):
            return total
        raise UsageError(
            f"the GPU's memory is unknown, so {names.FRACTION} would give no limit",
            f"Label node {pod.spec.node_name} with {names.NODE_GPU_MEMORY}=MIB, or ask for "
            f"{names.MEMORY}.",
        )

    async def node_labels(self, node: str) -> dict[str, str]:
        found = await self._api.get(f"/api/v1/nodes/{quote(node, safe='')}", Node)
        return found.metadata.labels if found else {}
