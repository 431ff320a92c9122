"""The few fields of a node and of a DaemonSet that the agent reads."""

from msgspec import Struct, field

from mps_agent.k8s.pod import Condition, Container, Metadata

# The GPU Operator's label, and its values while the node's driver is about to be unloaded.
DRIVER_UPGRADE = "nvidia.com/gpu-driver-upgrade-state"
UNLOADING = ("pod-deletion-required", "drain-required", "pod-restart-required")


class NodeStatus(Struct, frozen=True):
    conditions: tuple[Condition, ...] = ()
    allocatable: dict[str, str] = {}


class Node(Struct, frozen=True):
    metadata: Metadata = field(default_factory=Metadata)
    status: NodeStatus = field(default_factory=NodeStatus)

    @property
    def upgrades_its_driver(self) -> bool:
        labels = self.metadata.labels
        is_paused = labels.get("nvidia.com/gpu.deploy.client", "").endswith("driver-upgrade")
        return is_paused or labels.get(DRIVER_UPGRADE) in UNLOADING

    @property
    def is_shutting_down(self) -> bool:
        """Whether the kubelet has begun a graceful shutdown, which only this message shows."""
        ready = (each for each in self.status.conditions if each.type == "Ready")
        return any("node is shutting down" in each.message for each in ready)


class Requirement(Struct, frozen=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()

    def admits(self, labels: dict[str, str]) -> bool:
        value = labels.get(self.key)
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "DoesNotExist":
                return value is None
            case "Exists":
                return value is not None
        return True  # a comparison of numbers is rare, and a doubt must end no client


class Term(Struct, frozen=True, rename="camel"):
    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()

    def admits(self, node: Node) -> bool:
        labels, fields = node.metadata.labels, {"metadata.name": node.metadata.name}
        by_labels = all(each.admits(labels) for each in self.match_expressions)
        return by_labels and all(each.admits(fields) for each in self.match_fields)


class NodeSelector(Struct, frozen=True, rename="camel"):
    node_selector_terms: tuple[Term, ...] = (Term(),)


class NodeAffinity(Struct, frozen=True, rename="camel"):
    required_during_scheduling_ignored_during_execution: NodeSelector = NodeSelector()


class Affinity(Struct, frozen=True, rename="camel"):
    node_affinity: NodeAffinity = NodeAffinity()


class TemplateSpec(Struct, frozen=True, rename="camel"):
    node_selector: dict[str, str] = {}
    affinity: Affinity = Affinity()
    containers: tuple[Container, ...] = ()


class PodTemplate(Struct, frozen=True):
    metadata: Metadata = field(default_factory=Metadata)
    spec: TemplateSpec = field(default_factory=TemplateSpec)


class DaemonSetSpec(Struct, frozen=True):
    template: PodTemplate = field(default_factory=PodTemplate)


class DaemonSet(Struct, frozen=True):
    metadata: Metadata = field(default_factory=Metadata)
    spec: DaemonSetSpec = field(default_factory=DaemonSetSpec)

    def may_want(self, node: Node) -> bool:
        """Return False only if it certainly wants no pod there. Taints pass, so none counts."""
        spec = self.spec.template.spec
        required = spec.affinity.node_affinity.required_during_scheduling_ignored_during_execution
        return (
            self.metadata.deletion_grace_period_seconds is None
            and spec.node_selector.items() <= node.metadata.labels.items()
            and any(term.admits(node) for term in required.node_selector_terms)
        )
