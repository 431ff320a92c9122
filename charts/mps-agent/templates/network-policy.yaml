{{- $policy := .Values.networkPolicy }}
{{- if and (include "mps-agent.enabled" .) $policy.enabled }}
{{- $ports := dict }}
{{- if .Values.kai.enabled }}{{ $_ := set $ports "webhook" (list .Values.webhook.port .Values.webhook.metricsPort) }}{{ end }}
{{- /* Prometheus scrapes this port, and the API server calls it for `kubectl mps`. */}}
{{- $_ := set $ports "node" (list .Values.node.port) }}
{{- range $component, $own := dict "device-plugin" .Values.devicePlugin "dra" .Values.dra }}
{{- if $own.enabled }}
{{- $served := list }}
{{- range append ($own.pools | default list) $own }}{{ $served = append $served (.env).MPS_AGENT_METRICS_PORT }}{{ end }}
{{- $_ := set $ports $component ($served | compact | uniq) }}
{{- /* A replaced pod goes on using the API server until the next has taken over. */}}
{{- $_ = set $ports "replaced-agent" list }}
{{- end }}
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
        {{- range $policy.apiServerPorts }}
        - {protocol: TCP, port: {{ int . }}}
        {{- end }}
        # Some clusters give pods the API server's name, and not its address.
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
{{- end }}
{{- end }}
