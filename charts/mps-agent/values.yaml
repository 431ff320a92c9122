image:
  # Build Dockerfile.ubuntu, and push it where your nodes can pull from.
  repository: localhost/mps-agent
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets. They must exist here, in KAI's reservation namespace, and in each namespace
  # with MPS pods under hostPath, whose gate runs this image.
  pullSecrets: []

# Confines mps-agent to a pool: only reservations on these nodes run MPS, and MPS pods go only there.
nodeSelector: {}

# Where groups live on each node. Every parent must be searchable by all users.
root: /run/mps-agent

kai:
  # false leaves the webhook out, for a cluster that has only the device plugin.
  enabled: true
  # These must match KAI's own settings.
  namespace: kai-resource-reservation
  serviceAccount: kai-resource-reservation
  appLabel: kai-resource-reservation
  groupLabel: runai-gpu-group

tenants:
  # How a KAI pod gets its group's pipe. csi: an inline CSI volume, which a `restricted` namespace
  # allows. hostPath: a hostPath and an init container, which need Pod Security level `privileged`.
  delivery: hostPath
  # Under KAI, false limits memory only, and lets each pod use all of an idle GPU's threads.
  threadLimit: true
  # true gives MPS pods their group's /dev/shm, which drivers before 580 need.
  # A pod overrides it with the annotation mps-agent.io/shared-shm.
  sharedShm: false

reservation:
  # Room for the agent and an MPS server. Requests stay as KAI sets them.
  limits:
    cpu: "2"
    memory: 2Gi
  # After a graceful delete, how long MPS goes on serving clients that are still there.
  gracePeriodSeconds: 300
  # Run as system-node-critical, so that the node's OOM killer takes reservations last. On a full
  # node, the kubelet then evicts other pods to admit one. A priorityClass.name of your own wins.
  nodeCritical: true
  # A disruption budget that lets no reservation be evicted. A drain then waits for each GPU's
  # pods to leave, and for KAI to delete their reservation.
  disruptionBudget: true
  priorityClass:
    # Without nodeCritical. Evicting a reservation kills every pod on its GPU, so it should go last.
    create: true
    name: mps-agent-reservation
  # Options of `mps-agent reserve`, as variables: {MPS_AGENT_NO_MULTI_USER: "true"}.
  env: {}
  # While the webhook is down. Ignore: new reservations run without MPS, so that pods without MPS
  # still bind. Fail: no GPU is newly shared until it is back.
  failurePolicy: Ignore

enforcement:
  # report, or evict a pod that stays over its share or outside MPS for graceSeconds.
  onViolation: report
  graceSeconds: 60
  # With evict: end the pod's GPU work first. That protects its neighbours, but can hang the daemon.
  terminateClients: false
  # These two give the agent CAP_SYS_ADMIN.
  # Have the driver (615 or later, cgroup v2) cap each tenant container's total.
  driverTotals: false
  # keep, or exclusive: shut processes without MPS out while all of a GPU's pods use MPS.
  computeMode: keep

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
  # A restart ends every MPS client on the node, so replace each pod yourself, after a drain.
  updateStrategy: OnDelete
  # Added to the nodeSelector above, and beats it.
  nodeSelector: {}
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]
  priorityClassName: system-node-critical
  # Where NVIDIA's runtime is not the default one. Tenants then need it too.
  runtimeClassName: ""
  # The kubelet's --root-dir.
  kubeletDir: /var/lib/kubelet
  # A node directory with the driver's bin/ and lib64/, to use instead of what the runtime mounts.
  driverDir: ""
  # Options of `mps-agent device-plugin`, as variables: {MPS_AGENT_GPU: "0 1"}.
  env: {}
  # It holds every GPU's MPS server, and running out of memory would end their clients.
  resources:
    requests: {cpu: 50m, memory: 128Mi}

# On each node that matches nodeSelector: metrics, sweeping, and a place to run `mps-agent status`.
node:
  enabled: true
  port: 9450
  # Serve CSI volumes even with tenants.delivery=hostPath, for pods that still have one. Helm does
  # so by itself once the driver is installed; an offline render cannot tell.
  csi: false
  # The kubelet's --root-dir, for CSI.
  kubeletDir: /var/lib/kubelet
  # In addition to the one above; for example {nvidia.com/gpu.present: "true"}.
  nodeSelector: {}
  tolerations: [{operator: Exists}]
  resources:
    requests: {cpu: 10m, memory: 64Mi}
    limits: {memory: 256Mi}

# Who may use `kubectl mps`, as RBAC subjects: [{kind: Group, name: sre}].
access:
  # status, events and doctor. They can read every pod's spec.
  viewers: []
  # The same, and restart.
  operators: []

# serviceMonitor and rules need the Prometheus Operator; dashboard is for Grafana's sidecar.
monitoring:
  serviceMonitor: false
  rules: false
  dashboard: false
  # Labels by which your Prometheus selects them.
  labels: {}
  # Where your copy of docs/runbook.md is published. Alerts link to its sections.
  runbookUrl: docs/runbook.md

webhook:
  replicas: 2
  resources:
    requests: {cpu: 50m, memory: 96Mi}
    limits: {memory: 256Mi}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

certificate:
  # self: made by Helm, and kept over upgrades. certManager or secret: every render is the same,
  # as GitOps needs.
  source: self
  # For certManager. Default: a self-signed Issuer.
  issuerRef: {}
  # For secret: a kubernetes.io/tls Secret for mps-agent-webhook.<namespace>.svc, and its CA as PEM.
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
