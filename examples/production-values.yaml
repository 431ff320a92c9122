# What we recommend for a fleet, in every mode. The install pages turn one mode on beside this file.

tenants:
  # KAI: pods get their pipe as a CSI volume, so their namespaces can stay `restricted`.
  delivery: csi
  # Shares that add up to 100% then fit beside what the driver reserves.
  headroom: auto
  # Drivers before 580 need this. If all of yours are newer, set it to false: under KAI, pods on
  # one GPU can otherwise read each other's /dev/shm.
  sharedShm: auto

enforcement:
  # Replace pods that cannot work, and only report those that take too much. Evict over_share too
  # once `mps-agent verify` has shown that excess_at_limit is not above 0 on your driver.
  onViolation: {cut_off: evict, not_a_tenant: evict, outside_mps: report, over_share: report}

node:
  # Under CSI, MPS pods need the node service to start and to end.
  priorityClassName: system-node-critical

dra:
  # Upgrades then end no client. On an existing install, first read docs/operate/upgrades.md.
  updateStrategy: RollingUpdate

devicePlugin:
  updateStrategy: RollingUpdate

# With the Prometheus Operator and Grafana's sidecar:
# monitoring: {serviceMonitor: true, rules: true, dashboard: true}

# Who may use `kubectl mps`:
# access:
#   viewers: [{kind: Group, name: developers}]
#   operators: [{kind: Group, name: sre}]
