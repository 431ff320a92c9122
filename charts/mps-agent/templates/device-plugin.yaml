{{- if and (include "mps-agent.enabled" .) .Values.devicePlugin.enabled }}
{{- $plugin := .Values.devicePlugin }}
{{- $rules := include "mps-agent.supervisorRules" . | fromYaml }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "mps-agent.metadata" (list . "device-plugin") | nindent 2 }}
---
{{ include "mps-agent.clusterRole" (list . "device-plugin" .Release.Namespace (include "mps-agent.name" (list . "device-plugin")) $rules) }}
---
{{- $args := list (printf "--vgpu=%d" (int $plugin.slices)) }}
{{- if eq $plugin.unit "memory" }}{{ $args = list "--vgpu-memory" (printf "--chunk=%s" $plugin.chunk) }}{{ end }}
{{- if $plugin.byModel }}
{{- if $plugin.resourceName }}{{ fail "devicePlugin.byModel and devicePlugin.resourceName both name the resource" }}{{ end }}
{{- $args = append $args "--by-model" }}
{{- end }}
{{- with $plugin.resourceName }}{{ $args = append $args (printf "--resource-name=%s" .) }}{{ end }}
{{- /* The kubelet keeps device-plugins/ in one place, whatever its --root-dir. */}}
{{- $mounts := dict "device-plugins" (dict "hostPath" "/var/lib/kubelet/device-plugins") }}
{{- $_ := set $mounts "pod-resources" (dict "hostPath" (printf "%s/pod-resources" $plugin.kubeletDir) "mountPath" "/var/lib/kubelet/pod-resources" "readOnly" true) }}
{{ include "mps-agent.nodeAgent" (dict "root" . "component" "device-plugin" "values" $plugin "args" $args "mounts" $mounts) }}
{{- end }}
