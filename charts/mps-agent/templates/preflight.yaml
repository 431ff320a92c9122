{{- define "mps-agent.preflightSpec" -}}
{{ include "mps-agent.pod" . }}
serviceAccountName: {{ .Values.kai.serviceAccount | quote }}
automountServiceAccountToken: false
restartPolicy: Never
hostPID: true
nodeSelector: {kubernetes.io/os: linux}
tolerations: [{operator: Exists}]
containers:
  - name: preflight
    {{- include "mps-agent.container" . | nindent 4 }}
    command: [mps-agent, --version]
    securityContext:
      runAsUser: 0
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL], add: {{ include "mps-agent.capabilities" (include "mps-agent.supervisorEnv" (list . .Values.reservation.env) | fromJson) }}}
    volumeMounts:
      - {name: root, mountPath: /root-of-groups}
volumes:
  - name: root
    hostPath: {path: {{ .Values.root | quote }}, type: DirectoryOrCreate}
{{- end }}
{{- if include "mps-agent.enabled" . }}
{{- if and .Values.hami.enabled (not .Values.kai.enabled) }}{{ fail "hami.enabled is for KAI's pods, and needs kai.enabled" }}{{ end }}
{{- if .Values.preflight }}
{{- $own := lookup "v1" "Namespace" "" .Release.Namespace | dig "metadata" "labels" "pod-security.kubernetes.io/enforce" "" }}
{{- if has $own (list "baseline" "restricted") }}
{{- fail (printf "Pod Security level %q in namespace %s would reject mps-agent's own pods, which mount the node's directories. First run: kubectl label --overwrite namespace %s pod-security.kubernetes.io/enforce=privileged" $own .Release.Namespace .Release.Namespace) }}
{{- end }}
{{- end }}
{{- if and .Values.preflight .Values.kai.enabled }}
{{- $namespace := .Values.kai.namespace }}
{{- $live := lookup "v1" "Namespace" "" $namespace }}
{{- /* An offline render finds no namespace at all. */}}
{{- if and (not $live) (lookup "v1" "Namespace" "" "kube-system") }}
{{- fail (printf "KAI Scheduler does not seem to be installed: there is no namespace %s. Install KAI first, or set kai.namespace. Without KAI, set kai.enabled=false, and dra.enabled or devicePlugin.enabled." $namespace) }}
{{- end }}
{{- if .Capabilities.APIVersions.Has "kai.scheduler/v1/Config" }}
{{- range (lookup "kai.scheduler/v1" "Config" "" "").items }}
{{- if eq (dig "spec" "global" "gpuSharingMode" "" . | toString) "NvFractions" }}
{{- fail "KAI's NvFractions mode runs its own MPS daemon, which would compete with mps-agent's for each GPU. First set KAI's global.gpuSharingMode to NonMemoryEnforced or HamiCore." }}
{{- end }}
{{- end }}
{{- end }}
{{- $level := dig "metadata" "labels" "pod-security.kubernetes.io/enforce" "" $live }}
{{- if has $level (list "baseline" "restricted") }}
{{- fail (printf "Pod Security level %q in namespace %s would reject mps-agent's reservations, and so stop all GPU sharing. First run: kubectl label --overwrite namespace %s pod-security.kubernetes.io/enforce=privileged" $level $namespace $namespace) }}
{{- end }}
{{- /* A cluster-wide default or a policy engine shows only when a pod is tried. On OpenShift the
SCC that would admit it does not exist yet. */}}
{{- if not .Values.openshift.scc }}
{{- $spec := include "mps-agent.preflightSpec" . }}
{{- $name := include "mps-agent.name" (list . "reservation-preflight") }}
{{- /* Helm deletes this pod after use. `kubectl apply` leaves it, and can then change only its
image. So in an offline render each spec has a name of its own. */}}
{{- if not $live }}{{ $name = printf "%s-%s" $name (sha256sum $spec | trunc 8) }}{{ end }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}
  namespace: {{ $namespace | quote }}
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec: {{- $spec | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}
