{{- define "mps-agent.monitoring" -}}
name: {{ include "mps-agent.fullname" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- mergeOverwrite (include "mps-agent.labels" . | fromYaml) (.Values.monitoring.labels | default dict) | toYaml | nindent 2 }}
{{- end }}
{{- if and (include "mps-agent.enabled" .) .Values.monitoring.serviceMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "mps-agent.monitoring" . | nindent 2 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: mps-agent}
  endpoints:
    - port: metrics
      # `namespace`, `pod` and `container` name the tenant, not the exporter.
      honorLabels: true
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        # Without its key, a node service leaves out the metrics that name pods, namespaces and users.
        - {sourceLabels: [__meta_kubernetes_pod_annotation_mps_agent_io_port_key], targetLabel: __param_key}
        # The alerts go by these names.
        - sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          replacement: mps-agent-$1
          targetLabel: job
{{- end }}
{{- if and (include "mps-agent.enabled" .) .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "mps-agent.monitoring" . | nindent 2 }}
{{- $alerts := .Files.Get "files/alerts.yaml" | replace "docs/runbook.md" .Values.monitoring.runbookUrl | fromYaml }}
{{- $installed := dict "mps-agent" true "mps-agent-node" true "mps-agent-webhook" .Values.kai.enabled }}
{{- $changes := .Values.monitoring.alerts | default dict | deepCopy }}
spec:
  groups:
    {{- range $group := $alerts.groups }}
    {{- $rules := list }}
    {{- range $rule := $group.rules }}
    {{- $own := get $changes $rule.alert | default dict }}
    {{- $_ := unset $changes $rule.alert }}
    {{- with $own.for }}{{ $_ = set $rule "for" . }}{{ end }}
    {{- with $own.severity }}{{ $_ = set $rule.labels "severity" . }}{{ end }}
    {{- with $own.threshold }}
    {{- if not (regexMatch ">= [0-9]+" $rule.expr) }}{{ fail (printf "monitoring.alerts.%s has no threshold. Set its `for` instead." $rule.alert) }}{{ end }}
    {{- $_ = set $rule "expr" (regexReplaceAll ">= [0-9]+" $rule.expr (printf ">= %d" (int .))) }}
    {{- end }}
    {{- if dig "enabled" true $own }}{{ $rules = append $rules $rule }}{{ end }}
    {{- end }}
    {{- if and $rules (get $installed $group.name) }}
    - {{ dict "name" $group.name "rules" $rules | toYaml | nindent 6 | trim }}
    {{- end }}
    {{- end }}
{{- with keys $changes }}{{ fail (printf "monitoring.alerts names %s, and there is no such alert. files/alerts.yaml lists them." (first .)) }}{{ end }}
{{- end }}
{{- if and (include "mps-agent.enabled" .) .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "mps-agent.monitoring" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  mps-agent.json: {{ .Files.Get "files/dashboard.json" | quote }}
  mps-agent-fleet.json: {{ .Files.Get "files/fleet.json" | quote }}
{{- end }}
