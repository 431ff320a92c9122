{{/*
The DaemonSet of an agent that supervises all of a node's GPUs. Takes a dict:
  root       $
  component  its label, and its command
  values     its section of the values
  args       its own options
  env        optional: more of them, as variables
  mounts     the node's directories that it needs: {NAME: {hostPath, mountPath, type, readOnly}}
  pool       optional: the name of one of several such DaemonSets
*/}}
{{- define "mps-agent.nodeAgent" -}}
{{- $ := .root -}}
{{- $own := .values -}}
{{- $mounts := merge (dict) .mounts -}}
{{- $_ := set $mounts "root" (dict "hostPath" $.Values.root "type" "DirectoryOrCreate") -}}
{{- if $.Values.enforcement.driverTotals }}{{ $_ = set $mounts "cgroups" (dict "hostPath" "/sys/fs/cgroup") }}{{ end -}}
{{- $access := include "mps-agent.gpuAccess" . | fromJson -}}
{{- $mounts = merge $mounts $access.mounts -}}
{{- $poolLabel := .pool | empty | ternary (dict) (dict "mps-agent.io/pool" .pool) -}}
{{- $_ = include "mps-agent.beside" (list (printf "podLabels (%s)" .component) $own.podLabels (dict "mps-agent.io/pool" "")) -}}
{{- $own = merge (dict "podLabels" (merge (dict) $poolLabel ($own.podLabels | default dict))) (omit $own "podLabels") -}}
{{- $metadata := include "mps-agent.metadata" (list $ .component) | fromYaml -}}
{{- with .pool }}{{ $_ = set $metadata "name" (printf "%s-%s" $metadata.name .) }}{{ end -}}
{{- $nodeSelector := merge (dict) $own.nodeSelector $.Values.nodeSelector -}}
{{- if $own.yieldToDriverUpgrades }}{{ $_ = set $nodeSelector "nvidia.com/gpu.deploy.client" "true" }}{{ end -}}
{{- $handsOver := or $own.handOver (eq $own.updateStrategy "RollingUpdate") -}}
{{- $capabilities := include "mps-agent.capabilities" $ | fromYamlArray -}}
{{- if $own.mig -}}
{{- /* This capability opens every MIG instance, also one that is made after the pod has started. */ -}}
{{- $capabilities = append $capabilities "SYS_ADMIN" | uniq -}}
{{- $_ = merge $access.env (dict "MPS_AGENT_MIG" "true" "NVIDIA_MIG_MONITOR_DEVICES" "all") -}}
{{- end -}}
{{- $args := .args -}}
{{- with $.Values.tenants.sharedShm }}{{ $args = append $args (eq (toString .) "auto" | ternary "--shared-shm-if-needed" "--shared-shm") }}{{ end -}}
{{- if not $.Values.tenants.threadLimit }}{{ $args = append $args "--no-thread-limit" }}{{ end -}}
{{- if $.Values.selinux.enabled }}{{ $args = append $args (printf "--selinux-label=%s" $.Values.selinux.label) }}{{ end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  updateStrategy: {type: {{ $own.updateStrategy }}}
  {{- if $handsOver }}
  # So that a version which fails soon after its start stops the rollout too.
  minReadySeconds: 5
  {{- end }}
  selector:
    matchLabels: {{- include "mps-agent.selector" .component | fromYaml | merge (dict) $poolLabel | toYaml | nindent 6 }}
  template:
    {{- $pod := dict "root" $ "component" .component "values" $own }}
    {{- $_ = set $pod "nodeSelector" $nodeSelector }}
    {{- $_ = set $pod "annotations" (dict "mps-agent.io/takes-requests" "true") }}
    {{- include "mps-agent.podTemplate" $pod | nindent 4 }}
      {{- with $own.runtimeClassName }}
      runtimeClassName: {{ . | quote }}
      {{- end }}
      # The daemon and NVML name clients by their host pids.
      hostPID: true
      {{- if $handsOver }}
      # A replaced pod stays for as long as its daemons have clients. The agent ends it, not this.
      terminationGracePeriodSeconds: 315360000
      {{- end }}
      containers:
        # No liveness probe: a restart kills every client, and the keeper replaces a hung agent.
        - name: {{ .component }}
          {{- include "mps-agent.container" $ | nindent 10 }}
          command: [mps-agent, {{ .component }}]
          args: {{ toJson $args }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            {{- $defaults := dict "MPS_AGENT_ROOT" $.Values.root }}
            {{- if $handsOver }}{{ $defaults = merge $defaults (dict "MPS_AGENT_DAEMON_SET" $metadata.name "MPS_AGENT_READY_FILE" "/tmp/ready") }}{{ end }}
            {{- include "mps-agent.env" (list $defaults $access.env .env (include "mps-agent.enforcement" $ | fromYaml) $own.env) | trim | nindent 12 }}
          {{- if $handsOver }}
          # This holds the rollout until the agent has taken over. It never ends the container.
          startupProbe:
            exec: {command: [test, -e, /tmp/ready]}
            periodSeconds: 1
            timeoutSeconds: 10
            failureThreshold: 2000000000
          {{- end }}
          resources: {{ toJson $own.resources }}
          securityContext:
            runAsUser: 0
            {{- if $own.privileged }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: {{ toJson $capabilities }}}
            {{- end }}
            {{- if $.Values.selinux.enabled }}
            seLinuxOptions: {type: spc_t}
            {{- end }}
          volumeMounts:
            {{- range $name, $mount := $mounts }}
            - {name: {{ $name }}, mountPath: {{ .mountPath | default .hostPath | quote }}{{ if .readOnly }}, readOnly: true{{ end }}}
            {{- end }}
            {{- if $.Values.tenants.sharedShm }}
            - {name: root, subPath: .shm, mountPath: /dev/shm}
            {{- end }}
      volumes:
        {{- range $name, $mount := $mounts }}
        - name: {{ $name }}
          hostPath: {path: {{ quote .hostPath }}, type: {{ .type | default "Directory" }}}
        {{- end }}
{{- end }}
