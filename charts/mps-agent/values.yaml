# false installs nothing. A parent chart can name it as the dependency's condition.
enabled: true

# Replaces mps-agent at the start of objects' names. Choose it before the first install. A cluster
# still takes only one release.
fullnameOverride: ""

# Labels for every object and pod of the chart.
commonLabels: {}

global:
  # Replaces the registry in image.repository.
  imageRegistry: ""

image:
  # `make release` sets the repository and the digest in the packaged chart.
  repository: localhost/mps-agent
  # Default: the chart's appVersion.
  tag: ""
  # sha256:..., which pins the image whatever its tag.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets. They must exist here, and in KAI's reservation namespace.
  pullSecrets: []

# Confines mps-agent to a pool: its pods run only on these nodes, and under KAI so do MPS pods.
# Default: every Linux node, but under KAI none of the control plane that lacks nvidia.com/gpu.present.
nodeSelector: {}

# Where groups live on each node. Every parent must be searchable by all users.
root: /run/mps-agent

kai:
  # false leaves the webhook out, for a cluster that has only DRA or the device plugin.
  enabled: true
  # These must match KAI's own settings.
  namespace: kai-resource-reservation
  serviceAccount: kai-resource-reservation
  appLabel: kai-resource-reservation
  groupLabel: runai-gpu-group

tenants:
  # false limits memory only, and lets each pod use all of an idle GPU's threads. A DRA claim that
  # asks for threads still gets that limit.
  threadLimit: true
  # Lets a pod ask for no thread limit, with the annotation mps-agent.io/thread-limit: "false" or the
  # claim's parameter threadLimit.
  threadLimitOptOut: false
  # Lets each pod use this multiple of its share of the threads. At least 1.
  threadFactor: 1
  # Memory to leave out of each GPU's total, so that shares that add up to 100% fit beside what the
  # driver reserves: auto, a size such as 512M, or none.
  headroom: auto
  # Drivers before 580 need an MPS pod to have its server's /dev/shm, which the other MPS pods on its
  # GPU can then read. auto shares it only on nodes with such a driver, and true on all. With false,
  # DRA's and the device plugin's pods need neither CAP_SYS_ADMIN nor a privileged init container.
  # A KAI pod overrides this with the annotation mps-agent.io/shared-shm.
  sharedShm: auto
  # The most that such a /dev/shm can hold: under KAI for each GPU, and otherwise for each node.
  sharedShmSize: 8Gi

reservation:
  # After a graceful delete, how long MPS goes on serving clients that are still there.
  gracePeriodSeconds: 300
  # A disruption budget that lets no reservation be evicted. A drain then waits for each GPU's
  # pods to leave, and for KAI to delete their reservation.
  disruptionBudget: true
  # Added to those that KAI sets. There is no affinity, since KAI names the node.
  podLabels: {}
  podAnnotations: {}
  # Options of `mps-agent reserve`, as variables: {MPS_AGENT_MULTI_USER: "false"}.
  env: {}
  # While the webhook is down. Ignore: new reservations run without MPS, so that pods without MPS
  # still bind. Fail: no GPU is newly shared until it is back.
  failurePolicy: Ignore

enforcement:
  # What to do with a pod whose violation lasts for graceSeconds: report, evict, or a map that changes
  # single kinds. By default, cut_off, no_reservation and not_a_tenant are evicted, since such pods
  # cannot work anyway, and outside_mps is reported. over_share is evict-if-harmful: a pod is evicted
  # only while it takes memory that another has booked.
  onViolation:
  graceSeconds: 60
  # These two give the agent CAP_SYS_ADMIN.
  # Have the driver (615 or later, cgroup v2) cap each MPS pod's total.
  driverTotals: false
  # keep, or exclusive: shut processes without MPS out while all of a GPU's pods use MPS.
  computeMode: keep

# Run canaries: short-lived clients that prove each GPU's limits, and find a server that a killed
# client has wedged. They have not run on a GPU yet.
wedgeRecovery: true

# Gives KAI's sharing pods without MPS their limit for HAMi-core. They then need the webhook too.
hami:
  enabled: false

# Shares GPUs under the default scheduler. Keep it off nodes where another plugin offers them.
devicePlugin:
  enabled: false
  # slices offers mps-agent.io/vgpu; memory offers mps-agent.io/vgpu-memory, in chunks.
  unit: slices
  slices: 10
  chunk: 1Gi
  # Name the resource after each GPU's model, or as given.
  byModel: false
  resourceName: ""
  # pack fills one GPU before the next; spread puts each container on the emptiest.
  placement: pack
  # Offers each instance of a card in MIG mode as a GPU. This gives the agent CAP_SYS_ADMIN.
  mig: false
  # More DaemonSets, for nodes that need other values: [{name: big, nodeSelector: {...}, slices: 20}].
  # A pool's values replace those here. A node belongs to the first pool that selects it.
  pools: []
  # How a container gets its GPU: auto, envvar, cdi, runtime-cdi, volume-mounts or device-nodes.
  # examples/platforms has the values for each platform.
  deviceListStrategy: auto
  # For auto and cdi: the kind of the GPUs' CDI devices, and the node's directories of specs.
  # Default: /var/run/cdi, and for cdi also /etc/cdi.
  cdiKind: nvidia.com/gpu
  cdiDirs: []
  # Only for a node without NVIDIA's runtime, where nothing else lets the agent open the GPUs.
  privileged: false
  # Makes the GPU Operator (26.7 or later) wait for the pod, which leaves for a driver upgrade in
  # any case. Without that operator, the pod then runs nowhere.
  yieldToDriverUpgrades: false
  # Each pod hands its clients over to the next. With OnDelete, you choose when.
  updateStrategy: RollingUpdate
  # Added to the nodeSelector above, and beats it.
  nodeSelector: {}
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]
  priorityClassName: system-node-critical
  # As in a pod's metadata and spec.
  podLabels: {}
  podAnnotations: {}
  affinity: {}
  # Where NVIDIA's runtime is not the default one. Tenants then need it too.
  runtimeClassName: ""
  # The kubelet's --root-dir.
  kubeletDir: /var/lib/kubelet
  # A node directory with the driver's bin/ and lib64/, to use instead of what the runtime mounts.
  # device-nodes gives it to tenants too.
  driverDir: ""
  # Options of `mps-agent device-plugin`, as variables: {MPS_AGENT_GPU: "0 1"}.
  env: {}
  # It holds every GPU's MPS server, and running out of memory would end their clients.
  resources:
    requests: {cpu: 50m, memory: 128Mi}

# Shares GPUs exactly under the default scheduler, as a DRA driver. It needs Kubernetes 1.34 with the
# feature gate DRAConsumableCapacity. Keep it off nodes where a plugin or another driver offers them.
# Its values mean the same as under devicePlugin.
dra:
  enabled: false
  mig: false
  pools: []
  deviceListStrategy: auto
  cdiKind: nvidia.com/gpu
  cdiDirs: []
  privileged: false
  yieldToDriverUpgrades: false
  updateStrategy: RollingUpdate
  nodeSelector: {}
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]
  priorityClassName: system-node-critical
  podLabels: {}
  podAnnotations: {}
  affinity: {}
  runtimeClassName: ""
  kubeletDir: /var/lib/kubelet
  driverDir: ""
  env: {}
  resources:
    requests: {cpu: 50m, memory: 128Mi}

# On each node where a mode runs: metrics, what `kubectl mps` asks for, and under KAI the CSI driver.
node:
  port: 9450
  # The kubelet's --root-dir, for KAI's nodes.
  kubeletDir: /var/lib/kubelet
  # As in a pod's metadata and spec. Under KAI, MPS pods need this one to start and to end.
  podLabels: {}
  podAnnotations: {}
  priorityClassName: system-node-critical
  # Options of `mps-agent node`, as variables: {MPS_AGENT_LOG_FORMAT: json}.
  env: {}
  resources:
    requests: {cpu: 10m, memory: 64Mi}
    limits: {memory: 256Mi}

# Who may use `kubectl mps`, as RBAC subjects: [{kind: Group, name: sre}].
access:
  # status, events, logs, doctor and capacity. They can read every pod's spec.
  viewers: []
  # The same, and restart, stop, start and reap.
  operators: []
  # The same as viewers, and renew. They can evict every pod in the cluster.
  renewers: []

# serviceMonitor and rules need the Prometheus Operator; dashboard is for Grafana's sidecar.
monitoring:
  serviceMonitor: false
  rules: false
  dashboard: false
  # Labels by which your Prometheus selects them.
  labels: {}
  # Where your copy of docs/runbook.md is published. Each alert links to its own section.
  runbookUrl: docs/runbook.md
  # Changes to single alerts, by name. Each takes enabled, severity and for, and those that count
  # take threshold: {MpsShortOutages: {threshold: 5, severity: info}, MpsDown: {for: 5m}}
  alerts: {}

webhook:
  replicas: 2
  resources:
    requests: {cpu: 50m, memory: 96Mi}
    limits: {memory: 384Mi}
  nodeSelector: {}
  tolerations: []
  # As in a pod's metadata and spec.
  podLabels: {}
  podAnnotations: {}
  affinity: {}
  priorityClassName: ""
  # Options of `mps-agent webhook`, as variables: {MPS_AGENT_LOG_FORMAT: json}.
  env: {}
  # For an API server that cannot reach pods' addresses. Each replica then needs a node of its own,
  # with both ports free. On OpenShift, give its account an SCC that allows this.
  hostNetwork: false
  # Where it takes reviews, and where it serves metrics.
  port: 8443
  metricsPort: 9450
  # How long the API server waits for a review.
  timeoutSeconds: 5
  # A label selector for the namespaces whose pods may use MPS or get HAMi-core limits. Default: all.
  # Elsewhere a pod with `mps` is never bound. The label mps-agent.io/mps=required counts anyway.
  namespaceSelector: {}
  # Keeps a drain from taking all replicas at once.
  disruptionBudget:
    enabled: true
    # A number, or a percentage.
    maxUnavailable: 1

networkPolicy:
  # Lets the chart's pods be reached only on their own ports, and reach only the API server and DNS.
  enabled: false
  # Who may connect, as NetworkPolicy peers. Default: anyone, since no selector names the API server
  # on every cluster. A list must cover the API server and Prometheus.
  from: []
  # The port of the Service `kubernetes`, and those in `kubectl get endpointslice kubernetes`.
  apiServerPorts: [443, 6443]

certificate:
  # self: made by Helm, and kept over upgrades. certManager or secret: every render is the same,
  # as GitOps needs.
  source: self
  # For certManager. Default: a self-signed Issuer.
  issuerRef: {}
  # For secret: a kubernetes.io/tls Secret for mps-agent-webhook.<namespace>.svc, and its CA as PEM.
  # fullnameOverride changes that name too.
  secretName: ""
  caBundle: ""

# Before each install and upgrade, check that a reservation pod would be admitted and could pull
# the image. If it would not, all GPU sharing would stop.
preflight: true

openshift:
  # A SecurityContextConstraints that admits our reservations.
  scc: false

selinux:
  # Label what tenants mount, and run reservations as spc_t.
  enabled: false
  label: system_u:object_r:container_file_t:s0
