"""This module evicts a pod, which unlike a deletion respects its disruption budget."""

from mps_agent.k8s.api import Api, pod_path
from mps_agent.k8s.pod import Metadata


async def evict(api: Api, pod: Metadata, dry_run: bool = False) -> None:
    """Evict this very pod, and never a namesake. Raises ApiError."""
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name, "namespace": pod.namespace},
        "deleteOptions": {"preconditions": {"uid": pod.uid}},
    }
    path = f"{pod_path(pod.namespace, pod.name)}/eviction"
    await api.call("POST", path, bytes, {"dryRun": "All"} if dry_run else {}, eviction)
