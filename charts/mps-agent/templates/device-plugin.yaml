{{- if and (include "mps-agent.enabled" .) .Values.devicePlugin.enabled }}
{{- $rules := include "mps-agent.supervisorRules" (list . .Values.devicePlugin) | fromYaml }}
{{- $_ := set $rules "nodes" (list "get") }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "mps-agent.metadata" (list . "device-plugin") | nindent 2 }}
---
{{ include "mps-agent.clusterRole" (list . "device-plugin" .Release.Namespace (include "mps-agent.name" (list . "device-plugin")) $rules) }}
{{- $pools := (include "mps-agent.pools" (list . "devicePlugin") | fromJson).pools }}
{{- range $pool := $pools }}
{{- $plugin := $pool.values }}
{{- $path := $pool.path }}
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
{{- $_ := set $mounts "pod-resources" (dict "hostPath" (printf "%s/pod-resources" $plugin.kubeletDir) "mountPath" "/var/lib/kubelet/pod-resources" "readOnly" true) }}
{{- $env := dict "MPS_AGENT_PLACEMENT" $plugin.placement }}
{{ include "mps-agent.nodeAgent" (dict "root" $ "component" "device-plugin" "pool" $pool.name "values" $plugin "args" $args "env" $env "mounts" $mounts) }}
{{- end }}
{{- /* For each resource that is only offered in slices: how many a GPU has, in each pool. */}}
{{- $slices := dict }}
{{- $inChunks := list }}
{{- range $pools }}
{{- $chunked := eq .values.unit "memory" }}
{{- $resource := .values.resourceName | default (or $chunked .values.byModel | ternary "" "mps-agent.io/vgpu") }}
{{- if $chunked }}{{ $inChunks = append $inChunks $resource }}{{ end }}
{{- $_ := set $slices $resource (append (get $slices $resource | default list) (int .values.slices)) }}
{{- end }}
{{- range append $inChunks "" }}{{ $_ := unset $slices . }}{{ end }}
{{- with $slices }}
---
# Such a pod would take units of several GPUs, and never start.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "mps-agent.name" (list $ "units") }}
  labels: {{- include "mps-agent.labels" $ | nindent 4 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  validations:
    {{- range $resource, $sizes := . }}
    - expression: >-
        (object.spec.containers + object.spec.?initContainers.orValue([])).all(c,
        [quantity(string(c.?resources.?limits[{{ quote $resource }}].orValue("0"))).asInteger()].all(units,
        {{ toJson $sizes }}.exists(size, units <= size || units % size == 0)))
      message: >-
        a GPU has {{ uniq $sizes | join " or " }} of {{ $resource }}, and MPS serves a container from one GPU.
        Ask for at most that many, or for a multiple, which gives whole GPUs without MPS.
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "mps-agent.name" (list $ "units") }}
  labels: {{- include "mps-agent.labels" $ | nindent 4 }}
spec:
  policyName: {{ include "mps-agent.name" (list $ "units") }}
  validationActions: [Deny]
{{- end }}
{{- end }}
