{{/*
An affinity that also keeps a pod off the nodes that any of some node selectors match, as JSON.
Takes (list AFFINITY SELECTORS). A node escapes a selector by differing in any one label, and only
whole terms are alternatives, so each selector multiplies the terms by its labels.
*/}}
{{- define "mps-agent.avoiding" -}}
{{- $affinity := first . | default dict | deepCopy -}}
{{- $nodes := $affinity.nodeAffinity | default dict -}}
{{- $terms := ($nodes.requiredDuringSchedulingIgnoredDuringExecution).nodeSelectorTerms | default (list dict) -}}
{{- range $selector := last . -}}
{{- $narrowed := list -}}
{{- range $term := $terms -}}
{{- range $key, $value := $selector -}}
{{- $differs := dict "key" $key "operator" "NotIn" "values" (list $value) -}}
{{- $narrowed = append $narrowed (set (deepCopy $term) "matchExpressions" (append ($term.matchExpressions | default list) $differs)) -}}
{{- end -}}
{{- end -}}
{{- $terms = $narrowed -}}
{{- $_ := set $nodes "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) -}}
{{- $_ = set $affinity "nodeAffinity" $nodes -}}
{{- end -}}
{{ toJson $affinity }}
{{- end }}
