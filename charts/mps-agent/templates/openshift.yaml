{{- if and (include "mps-agent.enabled" .) .Values.openshift.scc }}
apiVersion: security.openshift.io/v1
kind: SecurityContextConstraints
metadata:
  name: {{ include "mps-agent.fullname" . }}
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
allowHostDirVolumePlugin: true
allowHostPID: true
allowHostIPC: false
allowHostNetwork: false
allowHostPorts: false
allowPrivilegedContainer: false
allowPrivilegeEscalation: false
{{- $capabilities := include "mps-agent.capabilities" . | fromYamlArray }}
{{- range include "mps-agent.nodeAgentValues" . | fromJsonArray }}
{{- if .mig }}{{ $capabilities = append $capabilities "SYS_ADMIN" | uniq }}{{ end }}
{{- end }}
allowedCapabilities: {{ toJson $capabilities }}
readOnlyRootFilesystem: false
runAsUser: {type: RunAsAny}
seLinuxContext: {type: RunAsAny}
fsGroup: {type: RunAsAny}
supplementalGroups: {type: RunAsAny}
seccompProfiles: ["*"]
volumes: [configMap, downwardAPI, emptyDir, hostPath, projected, secret]
users:
  - system:serviceaccount:{{ .Values.kai.namespace }}:{{ .Values.kai.serviceAccount }}
  - system:serviceaccount:{{ .Release.Namespace }}:{{ include "mps-agent.name" (list . "node") }}
  - system:serviceaccount:{{ .Release.Namespace }}:{{ include "mps-agent.name" (list . "device-plugin") }}
  - system:serviceaccount:{{ .Release.Namespace }}:{{ include "mps-agent.name" (list . "dra") }}
{{- end }}
