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
{{- $affinity := first . | default dict | deepCopy -}}
{{- with last . -}}
{{- $nodes := $affinity.nodeAffinity | default dict -}}
{{- $escapes := (include "mps-agent.escapes" . | fromJson).terms -}}
{{- $terms := list -}}
{{- range $own := ($nodes.requiredDuringSchedulingIgnoredDuringExecution).nodeSelectorTerms | default (list dict) -}}
{{- range $escapes }}{{ $terms = append $terms (set (deepCopy $own) "matchExpressions" (concat ($own.matchExpressions | default list) .)) }}{{ end -}}
{{- end -}}
{{- $_ := set $nodes "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) -}}
{{- $_ = set $affinity "nodeAffinity" $nodes -}}
{{- end -}}
{{ toJson $affinity }}
{{- end }}

{{/* The values of both node agents and of all their pools, as a JSON list. */}}
{{- define "mps-agent.nodeAgentValues" -}}
{{- $dra := .Values.dra | default dict -}}
{{ concat (.Values.devicePlugin.pools | default list) ($dra.pools | default list) (list .Values.devicePlugin $dra) | toJson }}
{{- end }}
