"""Finds the chart's pods, and what a new agent pod would be like."""

from collections.abc import Sequence

from msgspec import Struct, field

from mps_agent.k8s.api import Api, pod_path
from mps_agent.k8s.names import CHART_SELECTOR, COMPONENT, REPLACED_AGENT
from mps_agent.k8s.nodes import DaemonSet, PodTemplate
from mps_agent.k8s.pod import Metadata, Pod
from mps_agent.model.errors import UsageError
from mps_agent.model.text import listing
from mps_agent.sources.kai import names

USUAL_NAMESPACE = "mps-agent"
REVISION = "controller-revision-hash"  # Kubernetes puts this label on a DaemonSet's pods
POOL = "mps-agent.io/pool"  # the chart puts this one on the pods of a pool


class ControllerRevision(Struct):
    metadata: Metadata
    revision: int = 0
    data: DaemonSet = field(default_factory=DaemonSet)


class Install(Struct, frozen=True):
    """The chart's pods, oldest first, and the revisions of its DaemonSets."""

    pods: Sequence[Pod] = ()
    revisions: Sequence[ControllerRevision] = ()

    def of(self, component: str) -> list[Pod]:
        return [pod for pod in self.pods if component_of(pod) == component]

    @property
    def has_ready_webhook(self) -> bool:
        return any(pod.is_ready for pod in self.of("webhook"))

    def node_services(self) -> dict[str, Pod]:
        """Return the newest node service of each node."""
        return {pod.spec.node_name: pod for pod in self.of("node") if pod.spec.node_name}

    def agents(self) -> dict[tuple[str, str], Pod]:
        """Return the agents that DaemonSets run, by node and source: a component is its command."""
        return {
            (pod.spec.node_name, component_of(pod)): pod
            for pod in self.pods
            if REVISION in pod.metadata.labels and pod.spec.node_name
            if component_of(pod) not in ("node", REPLACED_AGENT)
        }

    def outdated(self, agent: Pod) -> str | None:
        """Say whether a new pod in this one's place would have another version or settings."""
        labels = agent.metadata.labels
        if REVISION in labels:
            own = (r for r in self.revisions if _daemon_set(r) == _daemon_set(agent))
            if not (newest := max(own, key=lambda each: each.revision, default=None)):
                return None
            model: Pod | PodTemplate = newest.data.spec.template
            same = newest.metadata.labels.get(REVISION) == labels[REVISION]
        elif webhooks := self.of("webhook"):
            model = webhooks[-1]  # it gives reservations its own image
            wanted, own_checksum = (
                p.metadata.annotations.get(names.SETTINGS) for p in (model, agent)
            )
            same = wanted in (None, own_checksum) or names.STATE not in agent.metadata.annotations
        else:
            return None
        if _image_name(model) != _image_name(agent):
            return "version"
        return None if same else "settings"


def component_of(owner: Pod | ControllerRevision) -> str:
    return owner.metadata.labels.get(COMPONENT, "")


def _daemon_set(owner: Pod | ControllerRevision) -> tuple[str, str | None]:
    return component_of(owner), owner.metadata.labels.get(POOL)


def _image_name(pod: Pod | PodTemplate) -> list[str]:
    """Return the image without its registry, which an admission webhook may turn to a mirror."""
    return [container.image.rpartition("/")[2] for container in pod.spec.containers[:1]]


async def find_install(api: Api, namespace: str | None) -> Install:
    """Find the chart's pods. Anyone can copy their labels, so only one namespace counts."""
    path = pod_path(namespace) if namespace else "/api/v1/pods"
    found = await api.list_pods(path, labelSelector=CHART_SELECTOR, resourceVersion="0")
    pods = [pod for pod in found.items if not pod.finished]
    namespaces = sorted({pod.metadata.namespace for pod in pods})
    if USUAL_NAMESPACE in namespaces:
        pods = [pod for pod in pods if pod.metadata.namespace == USUAL_NAMESPACE]
    elif len(namespaces) > 1:
        raise UsageError(
            f"pods with the label {CHART_SELECTOR} are in {listing(namespaces)}",
            "Name the chart's namespace with --agent-namespace.",
        )
    return Install(sorted(pods, key=lambda pod: pod.metadata.creation_timestamp))


async def read_revisions(api: Api, install: Install) -> list[ControllerRevision]:
    if not install.agents():
        return []
    path = f"/apis/apps/v1/namespaces/{install.pods[0].metadata.namespace}/controllerrevisions"
    return (await api.list_all(path, ControllerRevision, labelSelector=CHART_SELECTOR)).items
