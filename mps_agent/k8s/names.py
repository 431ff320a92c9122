"""The names by which Kubernetes knows mps-agent, in every mode."""

DRIVER = "mps-agent.io"  # our name in CSI and in DRA

# Requests to an agent, on its own pod. A group's name follows each prefix.
REQUEST_PREFIX = "request.mps-agent.io/"
ANSWER_PREFIX = "answer.mps-agent.io/"

PORT_KEY = "mps-agent.io/port-key"  # on a node service's pod

# The labels of the chart's pods.
CHART_SELECTOR = "app.kubernetes.io/name=mps-agent"
COMPONENT = "app.kubernetes.io/component"
REPLACED_AGENT = "replaced-agent"  # the component of a pod that has stepped out of its DaemonSet
SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"  # an annotation of such a pod
