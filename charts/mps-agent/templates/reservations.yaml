{{- if .Values.kai.enabled }}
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
{{- end }}
