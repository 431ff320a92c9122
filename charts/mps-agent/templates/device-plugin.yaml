{{- if and (include "mps-agent.enabled" .) .Values.devicePlugin.enabled }}
{{- $plugin := .Values.devicePlugin }}
{{- $rules := include "mps-agent.supervisorRules" . | fromYaml }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "mps-agent.metadata" (list . "device-plugin") | nindent 2 }}
---
{{ include "mps-agent.clusterRole" (list . "device-plugin" .Release.Namespace (include "mps-agent.name" (list . "device-plugin")) $rules) }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "mps-agent.metadata" (list . "device-plugin") | nindent 2 }}
spec:
  updateStrategy: {type: {{ $plugin.updateStrategy }}}
  selector:
    matchLabels: {{- include "mps-agent.selector" "device-plugin" | nindent 6 }}
  template:
    {{- $pod := dict "root" . "component" "device-plugin" "values" $plugin }}
    {{- $_ := set $pod "nodeSelector" (merge (dict) $plugin.nodeSelector .Values.nodeSelector) }}
    {{- $_ = set $pod "annotations" (dict "mps-agent.io/takes-requests" "true") }}
    {{- include "mps-agent.podTemplate" $pod | nindent 4 }}
      {{- with $plugin.runtimeClassName }}
      runtimeClassName: {{ . | quote }}
      {{- end }}
      # The daemon and NVML name clients by their host pids.
      hostPID: true
      containers:
        # No liveness probe: a restart kills every client, and the agent heals its daemons itself.
        - name: device-plugin
          {{- include "mps-agent.container" . | nindent 10 }}
          command: [mps-agent, device-plugin]
          args:
            {{- if eq $plugin.unit "memory" }}
            - --vgpu-memory
            - {{ printf "--chunk=%s" $plugin.chunk | quote }}
            {{- else }}
            - --vgpu={{ int $plugin.slices }}
            {{- end }}
            {{- if $plugin.byModel }}
            {{- if $plugin.resourceName }}{{ fail "devicePlugin.byModel and devicePlugin.resourceName both name the resource" }}{{ end }}
            - --by-model
            {{- end }}
            {{- with $plugin.resourceName }}
            - {{ printf "--resource-name=%s" . | quote }}
            {{- end }}
            {{- if .Values.tenants.sharedShm }}
            - --shared-shm
            {{- end }}
            {{- if .Values.selinux.enabled }}
            - {{ printf "--selinux-label=%s" .Values.selinux.label | quote }}
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            {{- $defaults := dict "MPS_AGENT_ROOT" .Values.root "NVIDIA_VISIBLE_DEVICES" "all" }}
            {{- include "mps-agent.env" (list $defaults (include "mps-agent.enforcement" . | fromYaml) $plugin.env) | trim | nindent 12 }}
          resources: {{ toJson $plugin.resources }}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: {{ include "mps-agent.capabilities" . }}}
            {{- if .Values.selinux.enabled }}
            seLinuxOptions: {type: spc_t}
            {{- end }}
          volumeMounts:
            - {name: root, mountPath: {{ .Values.root | quote }}}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            {{- if .Values.tenants.sharedShm }}
            - {name: root, subPath: .shm, mountPath: /dev/shm}
            {{- end }}
            {{- if .Values.enforcement.driverTotals }}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            {{- end }}
            {{- if $plugin.driverDir }}
            - {name: driver, mountPath: /usr/local/nvidia, readOnly: true}
            {{- end }}
      volumes:
        - name: root
          hostPath: {path: {{ .Values.root | quote }}, type: DirectoryOrCreate}
        # The kubelet keeps this one here, whatever its --root-dir.
        - name: device-plugins
          hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}
        - name: pod-resources
          hostPath: {path: {{ printf "%s/pod-resources" $plugin.kubeletDir | quote }}, type: Directory}
        {{- if .Values.enforcement.driverTotals }}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        {{- end }}
        {{- with $plugin.driverDir }}
        - name: driver
          hostPath: {path: {{ . | quote }}, type: Directory}
        {{- end }}
{{- end }}
