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
{{- $env := include "mps-agent.nodeAgentEnv" (list $ $own) | fromJson -}}
{{- $mountsShm := ne (lower $env.MPS_AGENT_SHARED_SHM) "false" -}}
{{- if include "mps-agent.isOn" $env.MPS_AGENT_DRIVER_TOTALS }}{{ $_ = set $mounts "cgroups" (dict "hostPath" "/sys/fs/cgroup") }}{{ end -}}
{{- $access := include "mps-agent.gpuAccess" . | fromJson -}}
{{- $mounts = merge $mounts $access.mounts -}}
{{- $poolLabel := .pool | empty | ternary (dict) (dict "mps-agent.io/pool" .pool) -}}
{{- $_ = include "mps-agent.beside" (list (printf "podLabels (%s)" .component) $own.podLabels (dict "mps-agent.io/pool" "")) -}}
{{- $own = merge (dict "podLabels" (merge (dict) $poolLabel ($own.podLabels | default dict))) (omit $own "podLabels") -}}
{{- /* The agent holds its GPUs open, so it leaves while the GPU Operator unloads the driver. */ -}}
{{- $unloading := dict "key" "nvidia.com/gpu-driver-upgrade-state" "operator" "NotIn" "values" (list "pod-deletion-required" "drain-required" "pod-restart-required") -}}
{{- $_ = set $own "affinity" (include "mps-agent.requiring" (list $own.affinity (list (list $unloading))) | fromJson) -}}
{{- $metadata := include "mps-agent.metadata" (list $ .component) | fromYaml -}}
{{- with .pool }}{{ $_ = set $metadata "name" (printf "%s-%s" $metadata.name .) }}{{ end -}}
{{- /* With CAP_SYS_ADMIN, this opens every MIG instance. */ -}}
{{- if include "mps-agent.isOn" $env.MPS_AGENT_MIG }}{{ $_ = set $access.env "NVIDIA_MIG_MONITOR_DEVICES" "all" }}{{ end -}}
{{- $unable := include "mps-agent.podsThatCannotHandOver" (list $ .component) -}}
{{- $args := .args -}}
{{- if not $.Values.tenants.threadLimit }}{{ $args = append $args "--no-thread-limit" }}{{ end -}}
{{- if $.Values.selinux.enabled }}{{ $args = append $args (printf "--selinux-label=%s" $.Values.selinux.label) }}{{ end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  updateStrategy: {type: {{ empty $unable | ternary $own.updateStrategy "OnDelete" }}}
  # So that a version which fails soon after its start stops the rollout too.
  minReadySeconds: 5
  selector:
    matchLabels: {{- include "mps-agent.selector" .component | fromYaml | merge (dict) $poolLabel | toYaml | nindent 6 }}
  template:
    {{- include "mps-agent.podTemplate" (dict "root" $ "component" .component "values" $own) | nindent 4 }}
      {{- with $own.runtimeClassName }}
      runtimeClassName: {{ . | quote }}
      {{- end }}
      # The daemon and NVML name clients by their host pids.
      hostPID: true
      # A replaced pod stays for as long as its daemons have clients. The agent ends it, not this.
      terminationGracePeriodSeconds: 315360000
      {{- if $mountsShm }}
      initContainers:
        # Tenants' /dev/shm must outlast this pod, so its tmpfs is the node's and not an emptyDir.
        - name: mount-shm
          {{- include "mps-agent.container" $ | nindent 10 }}
          command:
            - sh
            - -ec
            - mkdir -p "$0"; mountpoint -q "$0" || mount -t tmpfs -o nosuid,nodev,mode=755 mps-agent "$0"; mount -o "remount,size=$1" "$0"
            - {{ printf "%s/.dev-shm" $.Values.root | quote }}
            - {{ trimSuffix "i" $.Values.tenants.sharedShmSize | quote }}
          resources: {{ toJson $own.resources }}
          securityContext: {runAsUser: 0, privileged: true}
          volumeMounts:
            - {name: root, mountPath: {{ quote $.Values.root }}, mountPropagation: Bidirectional}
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
            {{- $defaults := dict "MPS_AGENT_ROOT" $.Values.root "MPS_AGENT_DAEMON_SET" $metadata.name "MPS_AGENT_READY_FILE" "/tmp/ready" }}
            {{- include "mps-agent.env" (list $defaults $access.env .env $env) | trim | nindent 12 }}
          # This holds the rollout until the agent has taken over. It never ends the container.
          startupProbe:
            exec: {command: [test, -e, /tmp/ready]}
            periodSeconds: 1
            timeoutSeconds: 10
            failureThreshold: 2000000000
          resources: {{ toJson $own.resources }}
          securityContext:
            runAsUser: 0
            {{- if $own.privileged }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: {{ include "mps-agent.nodeAgentCapabilities" $env }}}
            {{- if $mountsShm }}
            appArmorProfile: {type: Unconfined} # the runtime's own profile forbids every mount
            {{- end }}
            {{- end }}
            {{- if $.Values.selinux.enabled }}
            seLinuxOptions: {type: spc_t}
            {{- end }}
          volumeMounts:
            {{- range $name, $mount := $mounts }}
            - {name: {{ $name }}, mountPath: {{ .mountPath | default .hostPath | quote }}{{ if .readOnly }}, readOnly: true{{ end }}}
            {{- end }}
      volumes:
        {{- range $name, $mount := $mounts }}
        - name: {{ $name }}
          hostPath: {path: {{ quote .hostPath }}, type: {{ .type | default "Directory" }}}
        {{- end }}
{{- end }}

{{/* A node agent's options, as a JSON map of variables. Takes (list $ VALUES). */}}
{{- define "mps-agent.nodeAgentEnv" -}}
{{- $own := last . -}}
{{- $env := dict "MPS_AGENT_SHARED_SHM" (first .).Values.tenants.sharedShm "MPS_AGENT_MIG" $own.mig -}}
{{ include "mps-agent.variables" (list $env (include "mps-agent.supervisorEnv" (list (first .) $own.env) | fromJson)) }}
{{- end }}

{{/* Takes those variables. SYS_ADMIN gives each daemon its GPU's /dev/shm, and SETPCAP takes SYS_ADMIN from it.
Beside those, SYS_PTRACE adds little, and lets the agent read a tenant's variables. */}}
{{- define "mps-agent.nodeAgentCapabilities" -}}
{{- $forShm := eq (lower .MPS_AGENT_SHARED_SHM) "false" | ternary (list) (list "SYS_ADMIN" "SETPCAP" "SYS_PTRACE") -}}
{{ concat (include "mps-agent.capabilities" . | fromYamlArray) $forShm | uniq | toJson }}
{{- end }}

{{/* The names of running pods whose deletion would end their clients. Takes (list $ COMPONENT). */}}
{{- define "mps-agent.podsThatCannotHandOver" -}}
{{- range (lookup "v1" "Pod" (first .).Release.Namespace "").items -}}
{{- $isAgent := eq (dig "metadata" "labels" "app.kubernetes.io/component" "" .) (last $) -}}
{{- if and $isAgent (not (contains "MPS_AGENT_DAEMON_SET" (toJson .spec))) }} {{ .metadata.name }}{{ end -}}
{{- end -}}
{{- end }}
