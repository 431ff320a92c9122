{{- if and .Values.hami.enabled (not .Values.kai.enabled) }}{{ fail "hami.enabled is for KAI's pods, and needs kai.enabled" }}{{ end }}
{{- if and .Values.preflight .Values.kai.enabled }}
{{- $namespace := .Values.kai.namespace }}
{{- $level := dig "metadata" "labels" "pod-security.kubernetes.io/enforce" "" (lookup "v1" "Namespace" "" $namespace) }}
{{- if has $level (list "baseline" "restricted") }}
{{- fail (printf "Pod Security level %q in namespace %s would reject mps-agent's reservations, and so stop all GPU sharing. First run: kubectl label --overwrite namespace %s pod-security.kubernetes.io/enforce=privileged" $level $namespace $namespace) }}
{{- end }}
{{- /* A cluster-wide default or a policy engine shows only when a pod is tried. On OpenShift the
SCC that would admit it does not exist yet. */}}
{{- if not .Values.openshift.scc }}
apiVersion: v1
kind: Pod
metadata:
  name: mps-agent-reservation-preflight
  namespace: {{ $namespace | quote }}
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "mps-agent.pod" . | nindent 2 }}
  serviceAccountName: {{ .Values.kai.serviceAccount | quote }}
  automountServiceAccountToken: false
  restartPolicy: Never
  hostPID: true
  tolerations: [{operator: Exists}]
  containers:
    - name: preflight
      {{- include "mps-agent.container" . | nindent 6 }}
      command: [mps-agent, --version]
      resources:
        requests: {cpu: 1m, memory: 10Mi}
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
{{- end }}
