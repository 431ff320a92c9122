{{- if .Values.openshift.scc }}
apiVersion: security.openshift.io/v1
kind: SecurityContextConstraints
metadata:
  name: mps-agent
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
allowHostDirVolumePlugin: true
allowHostPID: true
allowHostIPC: false
allowHostNetwork: false
allowHostPorts: false
allowPrivilegedContainer: false
allowPrivilegeEscalation: false
allowedCapabilities: {{ include "mps-agent.capabilities" . }}
readOnlyRootFilesystem: false
runAsUser: {type: RunAsAny}
seLinuxContext: {type: RunAsAny}
fsGroup: {type: RunAsAny}
supplementalGroups: {type: RunAsAny}
seccompProfiles: ["*"]
volumes: [configMap, downwardAPI, emptyDir, hostPath, projected, secret]
users:
  - system:serviceaccount:{{ .Values.kai.namespace }}:{{ .Values.kai.serviceAccount }}
  - system:serviceaccount:{{ .Release.Namespace }}:mps-agent-node
  - system:serviceaccount:{{ .Release.Namespace }}:mps-agent-device-plugin
{{- end }}
