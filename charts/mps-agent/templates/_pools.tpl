{{/*
The DaemonSets of a node agent, as the JSON {pools: [{name, path, values}]}. Takes (list $ SECTION).
A node belongs to the first pool that selects it, and the section's own values come last.
*/}}
{{- define "mps-agent.pools" -}}
{{- $ := first . -}}
{{- $section := last . -}}
{{- $own := get $.Values $section -}}
{{- $found := list -}}
{{- $earlier := dict "names" list "selectors" list -}}
{{- range $pool := append ($own.pools | default list) dict -}}
{{- $values := omit $own "pools" -}}
{{- range $key, $value := $pool }}{{ $_ := set $values $key $value }}{{ end -}}
{{- $path := $pool.name | empty | ternary $section (printf "%s.pools[%s]" $section (toString $pool.name)) -}}
{{- if has $pool.name $earlier.names }}{{ fail (printf "two of %s.pools are named %s. Rename one." $section $pool.name) }}{{ end -}}
{{- $selector := merge (dict) $values.nodeSelector $.Values.nodeSelector -}}
{{- $rivals := $earlier.selectors -}}
{{- range $key, $value := $selector }}{{ $rivals = (include "mps-agent.given" (list $rivals $key $value) | fromJson).selectors }}{{ end -}}
{{- if not (has dict $rivals) -}}
{{- $_ := set $values "affinity" (include "mps-agent.avoiding" (list $values.affinity $rivals) | fromJson) -}}
{{- $_ = set $values "nodeSelector" (merge (dict "kubernetes.io/os" "linux") $selector) -}}
{{- if $values.yieldToDriverUpgrades }}{{ $_ = set $values.nodeSelector "nvidia.com/gpu.deploy.client" "true" }}{{ end -}}
{{- $found = append $found (dict "name" $pool.name "path" $path "values" $values) -}}
{{- else if $pool.name -}}
{{- fail (printf "%s would get no node, since an earlier pool selects all of them. Put the narrower pool first." $path) -}}
{{- end -}}
{{- $earlier = dict "names" (append $earlier.names $pool.name) "selectors" (append $earlier.selectors $selector) -}}
{{- end -}}
{{ dict "pools" $found | toJson }}
{{- end }}

{{/* What is left to match of some selectors on a node with one known label, as the JSON {selectors}.
Takes (list SELECTORS KEY VALUE). */}}
{{- define "mps-agent.given" -}}
{{- $key := index . 1 -}}
{{- $left := list -}}
{{- range first . -}}
{{- if or (not (hasKey . $key)) (eq (toJson (get . $key)) (toJson (last $))) }}{{ $left = append $left (omit . $key) }}{{ end -}}
{{- end -}}
{{ dict "selectors" $left | toJson }}
{{- end }}

{{/*
The alternatives by which a node escapes all of some selectors, as the JSON {terms}. It splits by one
label at a time, so pools that use the same labels add only one term each.
*/}}
{{- define "mps-agent.escapes" -}}
{{- $selectors := . -}}
{{- $terms := list -}}
{{- if not $selectors -}}
{{- $terms = list list -}}
{{- else if not (has dict $selectors) -}}
{{- $key := first $selectors | keys | sortAlpha | first -}}
{{- $values := list -}}
{{- range $selectors }}{{ if hasKey . $key }}{{ $values = append $values (get . $key) | uniq }}{{ end }}{{ end -}}
{{- $branches := list (list nil "NotIn" $values) -}}
{{- range $values }}{{ $branches = append $branches (list . "In" (list .)) }}{{ end -}}
{{- range $branches -}}
{{- $test := dict "key" $key "operator" (index . 1) "values" (last .) -}}
{{- $left := (include "mps-agent.given" (list $selectors $key (first .)) | fromJson).selectors -}}
{{- range (include "mps-agent.escapes" $left | fromJson).terms }}{{ $terms = append $terms (prepend . $test) }}{{ end -}}
{{- end -}}
{{- end -}}
{{- if gt (len $terms) 100 }}{{ fail "the pools select nodes by too many different labels, so keeping them apart would take over 100 affinity terms. Give all pools the same label keys." }}{{ end -}}
{{ dict "terms" $terms | toJson }}
{{- end }}

{{/* An affinity that also keeps a pod off the nodes of some selectors, as JSON. Takes (list AFFINITY SELECTORS). */}}
{{- define "mps-agent.avoiding" -}}
{{- if last . -}}
{{ include "mps-agent.requiring" (list (first .) (include "mps-agent.escapes" (last .) | fromJson).terms) }}
{{- else -}}
{{ first . | default dict | toJson }}
{{- end -}}
{{- end }}

{{/* An affinity that also requires one of some lists of expressions, as JSON. Takes (list AFFINITY LISTS). */}}
{{- define "mps-agent.requiring" -}}
{{- $affinity := first . | default dict | deepCopy -}}
{{- $nodes := $affinity.nodeAffinity | default dict -}}
{{- $terms := list -}}
{{- range $own := ($nodes.requiredDuringSchedulingIgnoredDuringExecution).nodeSelectorTerms | default (list dict) -}}
{{- range last $ }}{{ $terms = append $terms (set (deepCopy $own) "matchExpressions" (concat ($own.matchExpressions | default list) .)) }}{{ end -}}
{{- end -}}
{{- $_ := set $nodes "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) -}}
{{ set $affinity "nodeAffinity" $nodes | toJson }}
{{- end }}

{{/* The values of every node agent's DaemonSet, as a JSON list. */}}
{{- define "mps-agent.nodeAgentValues" -}}
{{- $all := list -}}
{{- range $section := list "devicePlugin" "dra" -}}
{{- if (get $.Values $section).enabled -}}
{{- range (include "mps-agent.pools" (list $ $section) | fromJson).pools }}{{ $all = append $all .values }}{{ end -}}
{{- end -}}
{{- end -}}
{{ toJson $all }}
{{- end }}

{{/* The affinity and the tolerations that put a pod wherever a mode runs, and nowhere else, as JSON. */}}
{{- define "mps-agent.whereModesRun" -}}
{{- $modes := include "mps-agent.nodeAgentValues" . | fromJsonArray -}}
{{- if include "mps-agent.servesCsi" . -}}
{{- /* KAI can share a GPU on any node, whatever its taints. Those would keep us off the control
plane, so this does instead, except where the GPU Operator has found a GPU. */ -}}
{{- $kai := dict "nodeSelector" (merge (dict "kubernetes.io/os" "linux") .Values.nodeSelector) "tolerations" (list (dict "operator" "Exists")) -}}
{{- $worker := list (dict "key" "node-role.kubernetes.io/control-plane" "operator" "DoesNotExist") -}}
{{- $hasGpu := list (dict "key" "nvidia.com/gpu.present" "operator" "In" "values" (list "true")) -}}
{{- if not .Values.nodeSelector }}{{ $_ := set $kai "affinity" (include "mps-agent.requiring" (list (dict) (list $worker $hasGpu)) | fromJson) }}{{ end -}}
{{- $modes = prepend $modes $kai -}}
{{- end -}}
{{- $terms := list -}}
{{- $tolerations := list -}}
{{- range $modes -}}
{{- $selected := list -}}
{{- /* It also stays during a driver upgrade. */ -}}
{{- range $key, $value := omit .nodeSelector "nvidia.com/gpu.deploy.client" }}{{ $selected = append $selected (dict "key" $key "operator" "In" "values" (list $value)) }}{{ end -}}
{{- $affinity := include "mps-agent.requiring" (list .affinity (list $selected)) | fromJson -}}
{{- $terms = concat $terms $affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms -}}
{{- $tolerations = concat $tolerations (.tolerations | default list) -}}
{{- end -}}
{{- if not $terms }}{{ fail "no mode is on. Set kai.enabled, dra.enabled or devicePlugin.enabled." }}{{ end -}}
{{- $required := dict "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" (uniq $terms)) -}}
{{ dict "affinity" (dict "nodeAffinity" $required) "tolerations" (uniq $tolerations) | toJson }}
{{- end }}
