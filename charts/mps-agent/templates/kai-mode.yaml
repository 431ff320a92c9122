{{- if and (include "mps-agent.enabled" .) .Values.kai.enabled }}
{{- if and .Values.preflight (.Capabilities.APIVersions.Has "kai.scheduler/v1/Config") }}
{{- range (lookup "kai.scheduler/v1" "Config" "" "").items }}
{{- if eq (dig "spec" "global" "gpuSharingMode" "" . | toString) "NvFractions" }}
{{- fail "KAI's NvFractions mode runs its own MPS daemon, which would compete with mps-agent's for each GPU. First set KAI's global.gpuSharingMode to NonMemoryEnforced or HamiCore." }}
{{- end }}
{{- end }}
{{- end }}
{{- $access := .Values.access | default dict }}
{{- $viewers := concat ($access.viewers | default list) ($access.operators | default list) }}
{{- if .Values.node.enabled }}
{{- $viewers = append $viewers (dict "kind" "ServiceAccount" "namespace" .Release.Namespace "name" (include "mps-agent.name" (list . "node"))) }}
{{- end }}
{{- /* `doctor` makes the same check. */}}
{{- $rule := dict "apiGroups" (list "kai.scheduler") "resources" (list "configs") "verbs" (list "list") }}
{{- include "mps-agent.access" (list . "ClusterRole" "" "kai-mode" $viewers (list $rule)) }}
{{- end }}
