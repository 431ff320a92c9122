{{/* `helm upgrade --reuse-values` drops the defaults of values that an older chart lacked, so
templates give such values their default again. */}}

{{- define "mps-agent.enabled" -}}
{{ if ne (toString .Values.enabled) "false" }}true{{ end }}
{{- end }}

{{- define "mps-agent.fullname" -}}
{{ .Values.fullnameOverride | default "mps-agent" }}
{{- end }}

{{/* An object's name. Takes (list $ SUFFIX). */}}
{{- define "mps-agent.name" -}}
{{ include "mps-agent.fullname" (first .) }}-{{ last . }}
{{- end }}

{{- define "mps-agent.image" -}}
{{- $image := .Values.image -}}
{{- $repository := $image.repository -}}
{{- with (.Values.global).imageRegistry -}}
{{- /* As for Docker, the first part is a registry if it is localhost, or has a dot or a port. */ -}}
{{- $repository = printf "%s/%s" (trimSuffix "/" .) (regexReplaceAll "^(localhost|[^/]*[.:][^/]*)/" $repository "") -}}
{{- end -}}
{{- if $image.digest -}}
{{ $repository }}{{ with $image.tag }}:{{ . }}{{ end }}@{{ $image.digest }}
{{- else -}}
{{ $repository }}:{{ $image.tag | default .Chart.AppVersion }}
{{- end }}
{{- end }}

{{/* The user's labels or annotations beside ours, as JSON. Takes (list VALUE-NAME THEIRS OURS). */}}
{{- define "mps-agent.beside" -}}
{{- $theirs := index . 1 | default dict -}}
{{- range $key, $_ := last . -}}
{{- if hasKey $theirs $key }}{{ fail (printf "%s cannot set %s, which mps-agent relies on. Remove that key." (first $) $key) }}{{ end -}}
{{- end -}}
{{ merge (dict) (last .) $theirs | toJson }}
{{- end }}

{{- define "mps-agent.labels" -}}
{{- $_ := include "mps-agent.beside" (list "commonLabels" .Values.commonLabels (include "mps-agent.selector" "any" | fromYaml)) -}}
{{- $labels := dict "app.kubernetes.io/name" "mps-agent" "app.kubernetes.io/instance" .Release.Name -}}
{{- $_ = set $labels "app.kubernetes.io/version" .Chart.AppVersion -}}
{{- $_ = set $labels "app.kubernetes.io/managed-by" .Release.Service -}}
{{ mergeOverwrite $labels (.Values.commonLabels | default dict) | toYaml }}
{{- end }}

{{/* Takes a component's name. `kubectl mps` finds pods by these, whatever the objects' names. */}}
{{- define "mps-agent.selector" -}}
app.kubernetes.io/name: mps-agent
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Takes (list $ NAME), for an object in the release's namespace. */}}
{{- define "mps-agent.metadata" -}}
{{- $ := first . -}}
name: {{ include "mps-agent.name" . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "mps-agent.labels" $ | nindent 2 }}
  app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* CEL: the annotations that only the webhook writes. Its own list is in sources/kai/names.py. */}}
{{- define "mps-agent.stamps" -}}
["mps-agent.io/group", "mps-agent.io/pinned-memory", "mps-agent.io/thread-percentage", "mps-agent.io/gpu-uuid", "mps-agent.io/hami-memory",
{{- "" }} "mps-agent.io/share-mib", "mps-agent.io/share-fraction", "mps-agent.io/process-pinned-memory", "mps-agent.io/process-thread-percentage"]
{{- end }}

{{/* CEL: whether a pod has a group label that another lacks. Takes (list $ POD OTHER). */}}
{{- define "mps-agent.hasOtherGroup" -}}
{{- $label := (first .).Values.kai.groupLabel -}}
{{- $pod := index . 1 -}}
has({{ $pod }}.metadata.labels) && {{ $pod }}.metadata.labels.exists(k,
{{- "" }} (k == {{ quote $label }} || k.startsWith({{ printf "%s/" $label | quote }})) &&
{{- "" }} {{ $pod }}.metadata.labels[k] != "" &&
{{- "" }} {{ $pod }}.metadata.labels[k] != {{ last . }}.metadata.?labels[k].orValue(""))
{{- end }}

{{/* What a reservation gets. The webhook's own list is in webhook/reservation.py. */}}
{{- define "mps-agent.capabilities" -}}
[SETUID, KILL, DAC_OVERRIDE{{ if include "mps-agent.needsSysAdmin" . }}, SYS_ADMIN{{ end }}]
{{- end }}

{{/* Only this class, or requests equal to the limits, make the kubelet lower a pod's OOM score. */}}
{{- define "mps-agent.reservationPriority" -}}
{{- with .Values.reservation -}}
{{ and (.nodeCritical | default false) (eq .priorityClass.name "mps-agent-reservation") | ternary "system-node-critical" .priorityClass.name }}
{{- end }}
{{- end }}

{{/* A pod with a CSI volume cannot finish terminating without the driver, so once there, it stays. */}}
{{- define "mps-agent.servesCsi" -}}
{{- $asked := or .Values.node.csi (eq (toString .Values.tenants.delivery) "csi") -}}
{{ if and .Values.node.enabled (or $asked (lookup "storage.k8s.io/v1" "CSIDriver" "" "mps-agent.io")) }}true{{ end }}
{{- end }}

{{/* For the metadata of each object that the driver needs: it also outlasts an uninstall. */}}
{{- define "mps-agent.keptForCsi" -}}
{{ if include "mps-agent.servesCsi" . }}annotations: {helm.sh/resource-policy: keep}{{ end }}
{{- end }}

{{- define "mps-agent.refusesHostPath" -}}
{matchExpressions: [{key: pod-security.kubernetes.io/enforce, operator: In, values: [baseline, restricted]}]}
{{- end }}

{{- define "mps-agent.needsSysAdmin" -}}
{{ if or .Values.enforcement.driverTotals (eq .Values.enforcement.computeMode "exclusive") }}true{{ end }}
{{- end }}

{{/* One word, or from a map the pairs KIND=ACTION. */}}
{{- define "mps-agent.onViolation" -}}
{{- $given := .Values.enforcement.onViolation | default "report" -}}
{{- if kindIs "map" $given -}}
{{- $pairs := list -}}
{{- range $kind, $action := $given }}{{ $pairs = append $pairs (printf "%s=%s" $kind $action) }}{{ end -}}
{{- $given = join "," $pairs -}}
{{- end -}}
{{ $given }}
{{- end }}

{{/* A map of variables for the webhook and the DRA driver, empty by default. */}}
{{- define "mps-agent.threadLimitOptOut" -}}
{{ if .Values.tenants.threadLimitOptOut }}MPS_AGENT_THREAD_LIMIT_OPT_OUT: "true"{{ end }}
{{- end }}

{{/* The supervisor's options, as a map of variables. */}}
{{- define "mps-agent.enforcement" -}}
{{- with .Values.enforcement -}}
{{- $onViolation := include "mps-agent.onViolation" $ -}}
{{- if and .terminateClients (not (contains "evict" $onViolation)) }}{{ fail "enforcement.terminateClients needs enforcement.onViolation=evict" }}{{ end -}}
MPS_AGENT_ON_VIOLATION: {{ $onViolation | quote }}
MPS_AGENT_VIOLATION_GRACE: "{{ int .graceSeconds }}"
MPS_AGENT_TERMINATE_CLIENTS: "{{ .terminateClients }}"
MPS_AGENT_DRIVER_TOTALS: "{{ .driverTotals }}"
MPS_AGENT_COMPUTE_MODE: {{ .computeMode }}
{{- end }}
{{ if eq (toString .Values.wedgeRecovery) "false" }}MPS_AGENT_NO_WEDGE_RECOVERY: "true"{{ end }}
{{ with .Values.tenants.headroom }}MPS_AGENT_HEADROOM: {{ quote . }}{{ end }}
{{ include "mps-agent.threadFactor" . }}
{{- end }}

{{/* The webhook and every agent must agree on this variable. It is a map, empty by default. */}}
{{- define "mps-agent.threadFactor" -}}
{{- $factor := .Values.tenants.threadFactor | default 1 | float64 -}}
{{ if ne $factor 1.0 }}MPS_AGENT_THREAD_FACTOR: {{ toJson $factor | quote }}{{ end }}
{{- end }}

{{/* Of the values that shape a reservation, so that `status --cluster` can flag an older one. */}}
{{- define "mps-agent.settingsChecksum" -}}
{{- $reservation := omit .Values.reservation "failurePolicy" "disruptionBudget" -}}
{{- /* These count only when set, so that their mere arrival makes no reservation look outdated. */ -}}
{{- range list "requests" "podLabels" "podAnnotations" -}}
{{- if not (get $reservation .) }}{{ $_ := unset $reservation . }}{{ end -}}
{{- end -}}
{{- /* Running reservations follow these three, so they count as their defaults. */ -}}
{{- $enforcement := pick .Values.enforcement "driverTotals" "computeMode" -}}
{{- range $key, $value := dict "onViolation" "report" "graceSeconds" 60 "terminateClients" false }}{{ $_ := set $enforcement $key $value }}{{ end -}}
{{- $values := list $reservation $enforcement .Values.selinux .Values.root -}}
{{- with include "mps-agent.threadFactor" . }}{{ $values = append $values . }}{{ end -}}
{{- with .Values.tenants.headroom }}{{ $values = append $values . }}{{ end -}}
{{ toJson $values | sha256sum | trunc 12 }}
{{- end }}

{{/* What a supervisor may do: see its tenants, tell them, and evict them only if that is on. */}}
{{- define "mps-agent.supervisorRules" -}}
pods: [list, watch]
events: [create]
{{- if contains "evict" (include "mps-agent.onViolation" .) }}
pods/eviction: [create]
{{- end }}
{{- end }}

{{/* Takes (list $ NAME SUBJECT-NAMESPACE SUBJECT RULES). RULES maps [GROUP:]RESOURCE to verbs. */}}
{{- define "mps-agent.clusterRole" -}}
{{- $ := first . -}}
{{- $name := include "mps-agent.name" (list $ (index . 1)) -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "mps-agent.labels" $ | nindent 4 }}
  {{- if eq (index . 1) "node" }}{{ include "mps-agent.keptForCsi" $ | nindent 2 }}{{ end }}
rules:
  {{- range $resource, $verbs := last . }}
  {{- $parts := splitList ":" (contains ":" $resource | ternary $resource (printf ":%s" $resource)) }}
  - {apiGroups: [{{ first $parts | quote }}], resources: [{{ last $parts }}], verbs: {{ toJson $verbs }}}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "mps-agent.labels" $ | nindent 4 }}
  {{- if eq (index . 1) "node" }}{{ include "mps-agent.keptForCsi" $ | nindent 2 }}{{ end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, namespace: {{ index . 2 | quote }}, name: {{ index . 3 | quote }}}
{{- end }}
