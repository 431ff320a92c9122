{{- if and (include "mps-agent.enabled" .) .Values.devicePlugin.enabled }}
{{- $rules := include "mps-agent.supervisorRules" . | fromYaml }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "mps-agent.metadata" (list . "device-plugin") | nindent 2 }}
---
{{ include "mps-agent.clusterRole" (list . "device-plugin" .Release.Namespace (include "mps-agent.name" (list . "device-plugin")) $rules) }}
{{- /* A node belongs to the first pool that selects it. devicePlugin's own values come last. */}}
{{- $earlier := dict "names" list "selectors" list }}
{{- range $pool := append (.Values.devicePlugin.pools | default list) dict }}
{{- $plugin := omit $.Values.devicePlugin "pools" }}
{{- range $key, $value := $pool }}{{ $_ := set $plugin $key $value }}{{ end }}
{{- $path := $pool.name | empty | ternary "devicePlugin" (printf "devicePlugin.pools[%s]" (toString $pool.name)) }}
{{- if has $pool.name $earlier.names }}{{ fail (printf "two of devicePlugin.pools are named %s. Rename one." $pool.name) }}{{ end }}
{{- if has $pool.nodeSelector $earlier.selectors }}{{ fail (printf "%s has the nodeSelector of an earlier pool, so it would get no node. Change one." $path) }}{{ end }}
{{- $_ := set $plugin "affinity" (include "mps-agent.avoiding" (list $plugin.affinity $earlier.selectors) | fromJson) }}
{{- $earlier = dict "names" (append $earlier.names $pool.name) "selectors" (append $earlier.selectors $pool.nodeSelector) }}
---
{{- $args := list (printf "--vgpu=%d" (int $plugin.slices)) }}
{{- if eq $plugin.unit "memory" }}{{ $args = list "--vgpu-memory" (printf "--chunk=%s" $plugin.chunk) }}{{ end }}
{{- if $plugin.byModel }}
{{- if $plugin.resourceName }}{{ fail (printf "%s.byModel and %s.resourceName both name the resource" $path $path) }}{{ end }}
{{- $args = append $args "--by-model" }}
{{- end }}
{{- with $plugin.resourceName }}{{ $args = append $args (printf "--resource-name=%s" .) }}{{ end }}
{{- /* The kubelet keeps device-plugins/ in one place, whatever its --root-dir. */}}
{{- $mounts := dict "device-plugins" (dict "hostPath" "/var/lib/kubelet/device-plugins") }}
{{- $_ = set $mounts "pod-resources" (dict "hostPath" (printf "%s/pod-resources" $plugin.kubeletDir) "mountPath" "/var/lib/kubelet/pod-resources" "readOnly" true) }}
{{- $env := dict "MPS_AGENT_PLACEMENT" ($plugin.placement | default "pack") }}
{{ include "mps-agent.nodeAgent" (dict "root" $ "component" "device-plugin" "pool" $pool.name "values" $plugin "args" $args "env" $env "mounts" $mounts) }}
{{- end }}
{{- end }}
