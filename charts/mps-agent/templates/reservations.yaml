{{- if and (include "mps-agent.enabled" .) .Values.kai.enabled }}
# What KAI's reservation account needs beyond KAI's own grants.
{{- $rules := include "mps-agent.supervisorRules" . | fromYaml }}
{{ include "mps-agent.clusterRole" (list . "reservation" .Values.kai.namespace .Values.kai.serviceAccount $rules) }}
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
