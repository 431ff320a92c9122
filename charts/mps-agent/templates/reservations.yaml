{{- if and (include "mps-agent.enabled" .) .Values.kai.enabled }}
# What KAI's reservation account needs beyond KAI's own grants.
{{- $rules := include "mps-agent.supervisorRules" . | fromYaml }}
{{ include "mps-agent.clusterRole" (list . "reservation" .Values.kai.namespace .Values.kai.serviceAccount $rules) }}
---
# Running reservations follow these settings. Their own list is in sources/kai/live_settings.py.
{{- $env := include "mps-agent.variables" (list (include "mps-agent.enforcement" . | fromYaml) .Values.reservation.env) | fromJson }}
{{- $live := dict "on_violation" $env.MPS_AGENT_ON_VIOLATION "violation_grace" $env.MPS_AGENT_VIOLATION_GRACE }}
{{- $yes := list "true" "t" "yes" "y" "on" "1" }}
{{- $_ := set $live "terminate_clients" (has (lower $env.MPS_AGENT_TERMINATE_CLIENTS) $yes | toString) }}
{{- $_ = set $live "wedge_recovery" (has (get $env "MPS_AGENT_NO_WEDGE_RECOVERY" | lower) $yes | not | toString) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "mps-agent.name" (list . "reservation") }}
  namespace: {{ .Values.kai.namespace | quote }}
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
data:
  live.json: {{ toJson $live | quote }}
{{- with .Values.reservation.priorityClass }}
{{- if and .create .name }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ .name }}
  labels: {{- include "mps-agent.labels" $ | nindent 4 }}
value: 1000000000
description: Reservation pods that host an MPS server. Evicting one kills every pod on its GPU.
{{- end }}
{{- end }}
{{- if eq (include "mps-agent.reservationPriority" .) "system-node-critical" }}
---
# Some clusters, such as GKE, allow this class only in a namespace that has a quota for it.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ include "mps-agent.name" (list . "reservation") }}
  namespace: {{ .Values.kai.namespace | quote }}
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical]}
{{- end }}
{{- if .Values.reservation.disruptionBudget }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "mps-agent.name" (list . "reservation") }}
  namespace: {{ .Values.kai.namespace | quote }}
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
spec:
  # Pods without a controller cannot have maxUnavailable, so this asks for more than there can be.
  minAvailable: 1000000
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app: {{ .Values.kai.appLabel | quote }}
      {{- if .Values.nodeSelector }}
      # Outside the pool, reservations are left as they are.
      mps-agent.io/reservation: "true"
      {{- end }}
{{- end }}
{{- end }}
