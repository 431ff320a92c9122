{{- if and (include "mps-agent.enabled" .) .Values.kai.enabled }}
# What KAI's reservation account needs beyond KAI's own grants.
{{- $rules := include "mps-agent.supervisorRules" (list . .Values.reservation) | fromYaml }}
{{ include "mps-agent.clusterRole" (list . "reservation" .Values.kai.namespace .Values.kai.serviceAccount $rules) }}
---
# Running reservations follow these settings. Their own list is in sources/kai/reserve.py.
{{- $env := include "mps-agent.supervisorEnv" (list . .Values.reservation.env) | fromJson }}
{{- $live := dict "on_violation" $env.MPS_AGENT_ON_VIOLATION "violation_grace" $env.MPS_AGENT_VIOLATION_GRACE }}
{{- $recovers := and (include "mps-agent.isOn" ($env.MPS_AGENT_WEDGE_RECOVERY | default true)) (not (include "mps-agent.isOn" $env.MPS_AGENT_NO_WEDGE_RECOVERY)) }}
{{- $_ := set $live "wedge_recovery" (empty $recovers | not | toString) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "mps-agent.name" (list . "reservation") }}
  namespace: {{ .Values.kai.namespace | quote }}
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
data:
  settings.json: {{ toJson $live | quote }}
---
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ include "mps-agent.name" (list . "reservation") }}
  namespace: {{ .Values.kai.namespace | quote }}
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
spec: {{- include "mps-agent.criticalQuota" . | nindent 2 }}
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
