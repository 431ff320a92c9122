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
{{- $capabilities := include "mps-agent.capabilities" (include "mps-agent.supervisorEnv" (list . .Values.reservation.env) | fromJson) | fromYamlArray }}
{{- $privileged := false }}
{{- range include "mps-agent.nodeAgentValues" . | fromJsonArray }}
{{- $own := include "mps-agent.nodeAgentCapabilities" (include "mps-agent.nodeAgentEnv" (list $ .) | fromJson) | fromJsonArray }}
{{- $capabilities = concat $capabilities $own | uniq }}
{{- /* A pod that has SETPCAP also has the init container that mounts tenants' /dev/shm. */}}
{{- $privileged = or $privileged .privileged (has "SETPCAP" $own) }}
{{- end }}
allowPrivilegedContainer: {{ $privileged }}
allowPrivilegeEscalation: {{ $privileged }}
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
