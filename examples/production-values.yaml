# The chart's defaults are what we recommend. These are the choices that differ between sites.

# The nodes whose GPUs are shared:
# nodeSelector: {nvidia.com/gpu.present: "true"}

# If every driver is 580 or later, no pod needs its MPS server's /dev/shm. The DRA driver and the
# device plugin then do without CAP_SYS_ADMIN and their privileged init container:
# tenants: {sharedShm: false}

# With the Prometheus Operator and Grafana's sidecar:
# monitoring: {serviceMonitor: true, rules: true, dashboard: true}

# Who may use `kubectl mps`:
access:
  viewers: []    # [{kind: Group, name: developers}]
  operators: []  # [{kind: Group, name: sre}]
