# The chart's monitoring.alerts changes a rule's `for`, its severity, and the number after `>=`.
# `namespace` and `pod` name a tenant. The rules drop them where they would name the exporter.
groups:
  - name: mps-agent
    rules:
      - alert: MpsClientsCutOff
        expr: >-
          (mps_agent_pod_violation{kind="cut_off"} > 0 or
          (max without (namespace, pod) (mps_agent_violations{kind="cut_off"}) > 0
          unless on (instance, group, kind) mps_agent_pod_violation))
          * on (instance, group) group_left (gpu_uuid) mps_agent_group_info
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A workload has lost its MPS server, so its CUDA calls fail.
          # The reason is looked up, since as a label its changes would restart the wait.
          description: &where >-
            {{ if $labels.pod }}Pod {{ $labels.namespace }}/{{ $labels.pod }} on node{{ else }}Node{{ end }}
            {{ or $labels.node $labels.instance }}, group {{ $labels.group }}, {{ $labels.gpu_uuid }}.
            {{- with $labels.kind }} Violation: {{ . }}.{{ end }}
            {{- with printf "mps_agent_reason{instance=%q,group=%q}" $labels.instance $labels.group | query }}
            Reason: {{ first . | label "code" }}.{{ end }}
          runbook_url: docs/runbook.md#mpsclientscutoff
      - alert: MpsServerWedged
        expr: >-
          max without (namespace, pod) (mps_agent_reason{code="ServerWedged"} == 1)
          * on (instance, group) group_left (gpu_uuid) mps_agent_group_info
        labels: {severity: critical}
        annotations:
          summary: New CUDA processes hang on an MPS server.
          description: *where
          runbook_url: docs/runbook.md#mpsserverwedged
      - alert: MpsUnlimited
        expr: >-
          (mps_agent_pod_violation{kind=~"outside_mps|wrong_gpu|overridden|no_daemon"} > 0 or
          (max without (namespace, pod) (mps_agent_violations{kind=~"outside_mps|wrong_gpu|overridden|no_daemon"}) > 0
          unless on (instance, group, kind) mps_agent_pod_violation))
          * on (instance, group) group_left (gpu_uuid) mps_agent_group_info
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A workload runs, or can start processes, without its limits.
          description: *where
          runbook_url: docs/runbook.md#mpsunlimited
      - alert: MpsPodsStranded
        expr: >-
          (mps_agent_pod_violation{kind="no_reservation"} > 0 or
          (max without (namespace, pod) (mps_agent_violations{kind="no_reservation"}) > 0
          unless on (instance, group, kind) mps_agent_pod_violation))
          * on (instance, group) group_left (gpu_uuid) mps_agent_group_info
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: An MPS pod can never run again, and has not been evicted.
          description: *where
          runbook_url: docs/runbook.md#mpspodsstranded
      - alert: MpsDown
        expr: >-
          max without (namespace, pod) (mps_agent_state{state="down"} == 1)
          * on (instance, group) group_left (gpu_uuid) mps_agent_group_info
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A GPU has no MPS daemon, so no pod starts on it.
          description: *where
          runbook_url: docs/runbook.md#mpsdown
      - alert: MpsCannotServe
        expr: >-
          max without (namespace, pod) (mps_agent_state{state="degraded"} == 1 and on (instance, group)
          (mps_agent_takes_work == 0 or mps_agent_reason{code="NoMemoryLimits"})
          unless on (instance, group) mps_agent_reason{code=~"ServerWedged|MemoryBorrowed"})
          * on (instance, group) group_left (gpu_uuid) mps_agent_group_info
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A GPU cannot serve new work.
          description: *where
          runbook_url: docs/runbook.md#mpscannotserve
      - alert: MpsUnsupervised
        expr: >-
          max without (namespace, pod) (mps_agent_state{state="unsupervised"} == 1
          unless on (instance, group) (mps_agent_workloads == 0 or mps_agent_violations{kind="no_reservation"} > 0))
          * on (instance, group) group_left (gpu_uuid) mps_agent_group_info
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: A GPU that has workloads has no live agent.
          description: *where
          runbook_url: docs/runbook.md#mpsunsupervised
      - alert: MpsIdleGpuUnsupervised
        expr: >-
          max without (namespace, pod) (mps_agent_state{state="unsupervised"} == 1
          and on (instance, group) mps_agent_workloads == 0)
          * on (instance, group) group_left (gpu_uuid) mps_agent_group_info
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A GPU without workloads has no live agent.
          description: *where
          runbook_url: docs/runbook.md#mpsidlegpuunsupervised
      - alert: MpsDegraded
        expr: >-
          max without (namespace, pod) (mps_agent_state{state="degraded"} == 1
          unless on (instance, group) (mps_agent_takes_work == 0 or mps_agent_reason{code="NoMemoryLimits"}))
          * on (instance, group) group_left (gpu_uuid) mps_agent_group_info
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A GPU still takes work, but needs attention.
          description: *where
          runbook_url: docs/runbook.md#mpsdegraded
      - alert: MpsViolation
        expr: >-
          (mps_agent_pod_violation{kind!~"cut_off|not_a_tenant|outside_mps|wrong_gpu|overridden|no_daemon|no_reservation"} > 0 or
          (max without (namespace, pod) (mps_agent_violations{kind!~"cut_off|not_a_tenant|outside_mps|wrong_gpu|overridden|no_daemon|no_reservation"}) > 0
          unless on (instance, group, kind) mps_agent_pod_violation))
          * on (instance, group) group_left (gpu_uuid) mps_agent_group_info
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A rule of a shared GPU is broken.
          description: *where
          runbook_url: docs/runbook.md#mpsviolation
      - alert: MpsTenantStuck
        expr: >-
          (mps_agent_pod_violation{kind="not_a_tenant"} > 0
          or on (instance, group, namespace, pod) mps_agent_pod_pending)
          * on (instance, group) group_left (gpu_uuid) mps_agent_group_info
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A pod holds a share of a GPU, but does not start.
          description: *where
          runbook_url: docs/runbook.md#mpstenantstuck
      - alert: MpsDaemonRestarting
        expr: >-
          (sum without (cause, namespace, pod) (
          increase(mps_agent_restarts_total{cause!~"requested|reconfigured|new_limits|moved"}[15m])) >= 3)
          * on (instance, group) group_left (gpu_uuid) mps_agent_group_info
        labels: {severity: warning}
        annotations:
          summary: An MPS daemon keeps dying or hanging.
          description: *where
          runbook_url: docs/runbook.md#mpsdaemonrestarting
      - alert: MpsShortOutages
        expr: >-
          (sum without (code, namespace, pod) (increase(mps_agent_events_total{
          code=~"DaemonDied|DaemonHung|SocketGone|AgentRestarted|ServerLost|GpuFault|ServerWedged|DaemonCannotFork"}[1h])) >= 3)
          * on (instance, group) group_left (gpu_uuid) mps_agent_group_info
        labels: {severity: warning}
        annotations:
          summary: A GPU keeps having outages that are too short for the other alerts.
          description: *where
          runbook_url: docs/runbook.md#mpsshortoutages
      - alert: MpsUsageUnknown
        expr: >-
          max without (namespace, pod) (mps_agent_usage_known == 0
          unless on (instance, group) mps_agent_state{state="stopped"} == 1)
          * on (instance, group) group_left (gpu_uuid) mps_agent_group_info
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: NVML does not answer, so violations go unseen.
          description: *where
          runbook_url: docs/runbook.md#mpsusageunknown
      - alert: MpsAgentOutdated
        expr: >-
          max without (namespace, pod) (mps_agent_agent_outdated == 1)
          * on (instance, group) group_left (gpu_uuid) mps_agent_group_info
        for: 7d
        labels: {severity: warning}
        annotations:
          summary: An agent has not followed an upgrade.
          description: *where
          runbook_url: docs/runbook.md#mpsagentoutdated
  - name: mps-agent-node
    rules:
      - alert: MpsExporterDown
        expr: >-
          up{job="mps-agent-node"} == 0 or absent(up{job="mps-agent-node"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ if $labels.instance }}The node service on {{ or $labels.node $labels.instance }} does not answer{{ else }}No node service is scraped{{ end }},
            so the other alerts cannot fire there.
          runbook_url: docs/runbook.md#mpsexporterdown
  - name: mps-agent-webhook
    rules:
      - alert: MpsWebhookDown
        expr: >-
          absent(up{job="mps-agent-webhook"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No webhook answers, so MPS pods cannot be created or bound.
          runbook_url: docs/runbook.md#mpswebhookdown
      - alert: MpsPodsRefused
        expr: >-
          sum by (operation) (increase(mps_agent_admissions_total{outcome="refused"}[5m])) >= 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The webhook keeps refusing pods at {{ $labels.operation }}.
          runbook_url: docs/runbook.md#mpspodsrefused
