{{- if include "mps-agent.enabled" . }}
# Through this Service, every user can ask about the pods whose UIDs they know, and about no others.
# Its name is fixed, since such a user cannot look it up.
apiVersion: v1
kind: Service
metadata:
  name: mps-agent-shares
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "mps-agent.selector" "node" | nindent 4 }}
  ports:
    - {port: {{ .Values.node.port }}, targetPort: metrics}
{{- $everyone := dict "apiGroup" "rbac.authorization.k8s.io" "kind" "Group" "name" "system:authenticated" }}
{{- $rule := dict "apiGroups" (list "") "resources" (list "services/proxy") "resourceNames" (list "mps-agent-shares") "verbs" (list "get") }}
{{- include "mps-agent.access" (list . "Role" .Release.Namespace "shares" (list $everyone) (list $rule)) }}
{{- end }}
