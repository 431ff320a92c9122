{{/* CEL: whether a pod asks KAI for a share of a GPU. Takes the expression for the pod. */}}
{{- define "mps-agent.sharesAGpu" -}}
{{ . }}.?metadata.?annotations.orValue({}).exists(k, k in ["gpu-fraction", "gpu-memory"])
{{- end }}

{{/* CEL: whether `object` has the annotation mps, with any value but false. */}}
{{- define "mps-agent.asksForMps" -}}
object.metadata.?annotations.mps.orValue("false").lowerAscii() != "false"
{{- end }}

{{/* CEL: whether the webhook must see a new pod, in any namespace. */}}
{{- define "mps-agent.needsReview" -}}
{{ include "mps-agent.asksForMps" . }} ||
{{- "" }} {{ include "mps-agent.stamps" . }}.exists(k, object.metadata.?annotations[k].hasValue())
{{- if .Values.hami.enabled }} || {{ include "mps-agent.sharesAGpu" "object" }}{{ end }}
{{- end }}
