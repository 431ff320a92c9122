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
      - alert: MpsServerWedged
        expr: mps_agent_reason{code="ServerWedged"} == 1
        labels: {severity: critical}
        annotations:
          summary: New CUDA processes hang on the MPS server of group {{ $labels.group }}.
          runbook_url: docs/runbook.md#a-wedged-server
      - alert: MpsDegraded
        expr: mps_agent_state{state="degraded"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Group {{ $labels.group }} is degraded.
          runbook_url: docs/runbook.md#a-group-is-degraded
      - alert: MpsDaemonRestarting
        expr: sum without (cause) (increase(mps_agent_restarts_total{cause!~"requested|reconfigured|moved"}[15m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: The daemon of group {{ $labels.group }} keeps dying or hanging.
          runbook_url: docs/runbook.md#a-hung-daemon
      - alert: MpsShortOutages
        expr: >-
          sum without (code) (increase(mps_agent_events_total{
          code=~"DaemonDied|DaemonHung|SocketGone|AgentRestarted|ServerLost|GpuFault|ServerWedged|DaemonCannotFork"}[1h])) >= 3
        labels: {severity: warning}
        annotations:
          summary: Group {{ $labels.group }} keeps having outages that are too short for the other alerts.
          runbook_url: docs/runbook.md#what-happened-earlier
      - alert: MpsViolation
        # Without a tenant, `namespace` and `pod` would name the exporter.
        expr: >-
          mps_agent_pod_violation > 0 or
          (max without (namespace, pod) (mps_agent_violations) > 0
          unless on (instance, group, kind) mps_agent_pod_violation)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ if $labels.pod }}Pod {{ $labels.namespace }}/{{ $labels.pod }} in group{{ else }}Group{{ end }}
            {{ $labels.group }} has a violation of kind {{ $labels.kind }}.
          runbook_url: docs/runbook.md#a-violation
      - alert: MpsUsageUnknown
        expr: mps_agent_usage_known == 0 unless ignoring (state) mps_agent_state{state="stopped"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: NVML does not answer for group {{ $labels.group }}, so violations go unseen.
          runbook_url: docs/runbook.md#gpu-reset
  - name: mps-agent-node
    rules:
      - alert: MpsExporterDown
        expr: up{job="mps-agent-node"} == 0 or absent(up{job="mps-agent-node"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ if $labels.instance }}The node service on {{ or $labels.node $labels.instance }} does not answer{{ else }}No node service is scraped{{ end }},
            so the other alerts cannot fire there.
          runbook_url: docs/runbook.md#the-node-service-or-the-webhook-is-down
  - name: mps-agent-webhook
    rules:
      - alert: MpsWebhookDown
        expr: absent(up{job="mps-agent-webhook"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No webhook answers, so MPS pods cannot be created or bound.
          runbook_url: docs/runbook.md#the-node-service-or-the-webhook-is-down
      - alert: MpsPodsRefused
        expr: sum by (operation) (increase(mps_agent_admissions_total{outcome="refused"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The webhook keeps refusing pods at {{ $labels.operation }}.
          runbook_url: docs/runbook.md#a-pod-is-refused-or-never-starts
