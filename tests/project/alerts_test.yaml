rule_files: [../../charts/mps-agent/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a healthy node is quiet, through a blip, requested restarts and a stopped GPU
    interval: 1m
    input_series:
      - {series: 'mps_agent_state{group="a",state="down"}', values: 0x18 1 0}
      - {series: 'mps_agent_state{group="b",state="stopped"}', values: 1x20}
      - {series: 'mps_agent_usage_known{group="b"}', values: 0x20}
      - {series: 'mps_agent_restarts_total{group="a",cause="requested"}', values: 0+1x20}
      - {series: 'mps_agent_violations{group="a",kind="over_share"}', values: 0x20}
      - {series: 'mps_agent_admissions_total{operation="create",outcome="refused"}', values: 0x9 1x11}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 20m, exp_samples: []}
  - name: lasting trouble fires each alert
    interval: 1m
    input_series:
      - {series: 'mps_agent_state{group="a",state="down"}', values: 1x20}
      - {series: 'mps_agent_state{group="b",state="unsupervised"}', values: 1x20}
      - {series: 'mps_agent_state{group="c",state="degraded"}', values: 1x20}
      - {series: 'mps_agent_usage_known{group="c"}', values: 0x20}
      - {series: 'mps_agent_restarts_total{group="a",cause="hung"}', values: 0+1x20}
      - {series: 'mps_agent_violations{group="a",kind="over_share"}', values: 1x20}
      - {series: 'mps_agent_admissions_total{operation="update",outcome="refused"}', values: 0+60x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="MpsDown"}', value: 1}
          - {labels: '{alertname="MpsUnsupervised"}', value: 1}
          - {labels: '{alertname="MpsDegraded"}', value: 1}
          - {labels: '{alertname="MpsDaemonRestarting"}', value: 1}
          - {labels: '{alertname="MpsViolation"}', value: 1}
          - {labels: '{alertname="MpsUsageUnknown"}', value: 1}
          - {labels: '{alertname="MpsPodsRefused"}', value: 1}
