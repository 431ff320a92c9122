{{- $policy := .Values.networkPolicy | default dict }}
{{- if and (include "mps-agent.enabled" .) $policy.enabled }}
{{- $ports := dict }}
{{- if .Values.kai.enabled }}
{{- $webhook := include "mps-agent.webhook" . | fromJson }}
{{- $_ := set $ports "webhook" (list $webhook.port $webhook.metricsPort) }}
{{- end }}
{{- /* Prometheus scrapes this port, and the API server calls it for `kubectl mps`. */}}
{{- if .Values.node.enabled }}{{ $_ := set $ports "node" (list .Values.node.port) }}{{ end }}
{{- if .Values.devicePlugin.enabled }}
{{- $served := list }}
{{- range append (.Values.devicePlugin.pools | default list) .Values.devicePlugin }}{{ $served = append $served (.env).MPS_AGENT_METRICS_PORT }}{{ end }}
{{- $_ := set $ports "device-plugin" ($served | compact | uniq) }}
{{- end }}
{{- if (.Values.dra).enabled }}
{{- $_ := set $ports "dra" (list (.Values.dra.env).MPS_AGENT_METRICS_PORT | compact) }}
{{- end }}
{{- /* A replaced pod goes on using the API server until the next has taken over. */}}
{{- range concat (.Values.devicePlugin.pools | default list) (list .Values.devicePlugin (.Values.dra | default dict)) }}
{{- if or .handOver (eq (toString .updateStrategy) "RollingUpdate") }}{{ $_ := set $ports "replaced-agent" list }}{{ end }}
{{- end }}
{{- range $component, $listening := $ports }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "mps-agent.metadata" (list $ $component) | nindent 2 }}
  {{- if eq $component "node" }}{{ include "mps-agent.keptForCsi" $ | nindent 2 }}{{ end }}
spec:
  podSelector:
    matchLabels: {{- include "mps-agent.selector" $component | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- with $listening }}
  ingress:
    - ports:
        {{- range . }}
        - {protocol: TCP, port: {{ int . }}}
        {{- end }}
      {{- with $policy.from }}
      from: {{ toJson . }}
      {{- end }}
  {{- end }}
  egress:
    - ports:
        {{- range $policy.apiServerPorts | default (list 443 6443) }}
        - {protocol: TCP, port: {{ int . }}}
        {{- end }}
        # Some clusters give pods the API server's name, and not its address.
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
{{- end }}
{{- end }}
