{{- define "mps-agent.preflightSpec" -}}
{{ include "mps-agent.pod" . }}
serviceAccountName: {{ .Values.kai.serviceAccount | quote }}
automountServiceAccountToken: false
restartPolicy: Never
hostPID: true
tolerations: [{operator: Exists}]
containers:
  - name: preflight
    {{- include "mps-agent.container" . | nindent 4 }}
    command: [mps-agent, --version]
    resources:
      requests: {{ merge (dict) (.Values.reservation.requests | default dict) (dict "cpu" "1m" "memory" "10Mi") | toJson }}
      limits: {{ toJson .Values.reservation.limits }}
    securityContext:
      runAsUser: 0
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL], add: {{ include "mps-agent.capabilities" . }}}
    volumeMounts:
      - {name: root, mountPath: /root-of-groups}
volumes:
  - name: root
    hostPath: {path: {{ .Values.root | quote }}, type: DirectoryOrCreate}
{{- end }}
{{- if include "mps-agent.enabled" . }}
{{- if and .Values.hami.enabled (not .Values.kai.enabled) }}{{ fail "hami.enabled is for KAI's pods, and needs kai.enabled" }}{{ end }}
{{- if and .Values.preflight (or .Values.node.enabled .Values.devicePlugin.enabled (.Values.dra).enabled) }}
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
image. So in an offline render each other spec has a name of its own, and the plain name stays with
the spec that it has always had: that of the default values, whose checksum this is. */}}
{{- $fixed := fromYaml $spec }}
{{- $_ := unset (first $fixed.containers) "image" }}
{{- $checksum := toJson $fixed | sha256sum | trunc 8 }}
{{- if and (not $live) (ne $checksum "a1506d13") }}{{ $name = printf "%s-%s" $name $checksum }}{{ end }}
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
