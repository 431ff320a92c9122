{{/* CEL: whether a pod asks KAI for a share of a GPU, even by an annotation that we do not know.
Takes the expression for the pod. The webhook's own list is in sources/kai/request.py. */}}
{{- define "mps-agent.sharesAGpu" -}}
{{ . }}.?metadata.?annotations.orValue({}).exists(k, k in ["gpu-fraction", "gpu-memory"] ||
{{- "" }} (k.startsWith("nvidia.com/container.") || k.startsWith("kai.scheduler/container.") ||
{{- "" }} k.startsWith("gpu-fraction.") || k.startsWith("gpu-memory.")) &&
{{- "" }} !k.endsWith(".gpu-compute.mode") && !k.endsWith(".gpus.devices"))
{{- end }}

{{/* CEL: whether a pod's limits follow from the annotation whose key is `k`. */}}
{{- define "mps-agent.isRequestKey" -}}
(k in ["mps", "gpu-fraction", "gpu-memory", "gpu-fraction.limit", "gpu-memory.limit",
{{- "" }} "gpu-fraction-num-devices", "gpu-fraction-container-name",
{{- "" }} "mps-agent.io/processes", "mps-agent.io/priority", "mps-agent.io/thread-limit"] ||
{{- "" }} k.startsWith("nvidia.com/container.") &&
{{- "" }} (k.endsWith(".gpu-memory.request") || k.endsWith(".gpu-memory.limit")) ||
{{- "" }} k.startsWith("kai.scheduler/container.") && k.endsWith(".gpu-memory.portion.limit"))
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
