groups:
  - name: mps-agent
    rules:
      - alert: MpsDown
        expr: mps_agent_state{state="down"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Group {{ $labels.group }} has no MPS daemon, so new processes run without limits.
          runbook_url: docs/runbook.md#a-group-is-down
      - alert: MpsUnsupervised
        expr: mps_agent_state{state="unsupervised"} == 1
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No live agent holds group {{ $labels.group }}.
          runbook_url: docs/runbook.md#a-hung-or-dead-agent
      - alert: MpsDegraded
        expr: mps_agent_state{state="degraded"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Group {{ $labels.group }} is degraded.
          runbook_url: docs/runbook.md#a-group-is-degraded
      - alert: MpsDaemonRestarting
        expr: sum without (cause) (increase(mps_agent_restarts_total{cause!="requested"}[15m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: The daemon of group {{ $labels.group }} keeps dying or hanging.
          runbook_url: docs/runbook.md#a-hung-daemon
      - alert: MpsViolation
        expr: mps_agent_violations > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Group {{ $labels.group }} has a violation of kind {{ $labels.kind }}.
          runbook_url: docs/runbook.md#a-violation
      - alert: MpsUsageUnknown
        expr: mps_agent_usage_known == 0 unless ignoring (state) mps_agent_state{state="stopped"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: NVML does not answer for group {{ $labels.group }}, so violations go unseen.
          runbook_url: docs/runbook.md#gpu-reset
      - alert: MpsPodsRefused
        expr: sum by (operation) (increase(mps_agent_admissions_total{outcome="refused"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The webhook keeps refusing pods at {{ $labels.operation }}.
          runbook_url: docs/runbook.md#a-pod-is-refused-or-never-starts
