{{- define "mps-agent.enabled" -}}
{{ if .Values.enabled }}true{{ end }}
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

{{/* What an agent needs, as a list. Takes its variables. The webhook's own list is in webhook/reservation.py. */}}
{{- define "mps-agent.capabilities" -}}
{{- $exclusive := eq (lower .MPS_AGENT_COMPUTE_MODE) "exclusive" -}}
{{- $admin := or $exclusive (include "mps-agent.isOn" .MPS_AGENT_DRIVER_TOTALS) (include "mps-agent.isOn" .MPS_AGENT_MIG) -}}
[SETUID, KILL, DAC_OVERRIDE{{ if $admin }}, SYS_ADMIN{{ end }}]
{{- end }}

{{/* Whether the agent takes a variable's value for true. */}}
{{- define "mps-agent.isOn" -}}
{{ if has (toString . | lower) (list "true" "t" "yes" "y" "on" "1") }}true{{ end }}
{{- end }}

{{/* A pod with a CSI volume cannot finish terminating without the driver. So when KAI's mode is
turned off, the driver stays for as long as a reservation of ours shows that there may be such pods. */}}
{{- define "mps-agent.servesCsi" -}}
{{- if .Values.kai.enabled -}}
true
{{- else if lookup "storage.k8s.io/v1" "CSIDriver" "" "mps-agent.io" -}}
{{- range (lookup "v1" "Pod" .Values.kai.namespace "").items }}{{ dig "metadata" "labels" "mps-agent.io/reservation" "" . }}{{ end -}}
{{- end -}}
{{- end }}

{{/* For the metadata of each object that the driver needs: it also outlasts an uninstall. */}}
{{- define "mps-agent.keptForCsi" -}}
{{ if include "mps-agent.servesCsi" . }}annotations: {helm.sh/resource-policy: keep}{{ end }}
{{- end }}

{{/* One word, or the pairs KIND=ACTION. The agent's own defaults are in model/enforcement.py. */}}
{{- define "mps-agent.onViolation" -}}
{{- $given := .Values.enforcement.onViolation | default dict -}}
{{- if kindIs "map" $given -}}
{{- $defaults := dict "cut_off" "evict" "no_reservation" "evict" "not_a_tenant" "evict" "outside_mps" "report" "over_share" "evict-if-harmful" -}}
{{- $pairs := list -}}
{{- range $kind, $action := merge (dict) $given $defaults }}{{ $pairs = append $pairs (printf "%s=%s" $kind $action) }}{{ end -}}
{{- $given = contains "evict" (join "," $pairs) | ternary (join "," $pairs) "report" -}}
{{- end -}}
{{ $given }}
{{- end }}

{{/* A map of variables for the webhook and the DRA driver, empty by default. */}}
{{- define "mps-agent.threadLimitOptOut" -}}
{{ if .Values.tenants.threadLimitOptOut }}MPS_AGENT_THREAD_LIMIT_OPT_OUT: "true"{{ end }}
{{- end }}

{{/* An agent's options, as a JSON map of variables. Takes (list $ ITS-OWN-ENV), which wins. Rights
and capabilities follow from this map, so that they fit however an option was set. */}}
{{- define "mps-agent.supervisorEnv" -}}
{{- $ := first . -}}
{{- $own := last . | default dict -}}
{{- $env := include "mps-agent.threadFactor" $ | fromYaml -}}
{{- with $.Values.enforcement -}}
{{- $_ := set $env "MPS_AGENT_ON_VIOLATION" (include "mps-agent.onViolation" $) -}}
{{- $_ = set $env "MPS_AGENT_VIOLATION_GRACE" (int .graceSeconds) -}}
{{- $_ = set $env "MPS_AGENT_DRIVER_TOTALS" .driverTotals -}}
{{- $_ = set $env "MPS_AGENT_COMPUTE_MODE" .computeMode -}}
{{- end -}}
{{- with $.Values.tenants.headroom }}{{ $_ := set $env "MPS_AGENT_HEADROOM" . }}{{ end -}}
{{- if not (or $.Values.wedgeRecovery (hasKey $own "MPS_AGENT_NO_WEDGE_RECOVERY")) }}{{ $_ := set $env "MPS_AGENT_WEDGE_RECOVERY" false }}{{ end -}}
{{ include "mps-agent.variables" (list $env $own) }}
{{- end }}

{{/* The webhook and every agent must agree on this variable. It is a map, empty by default. */}}
{{- define "mps-agent.threadFactor" -}}
{{- $factor := .Values.tenants.threadFactor | default 1 | float64 -}}
{{ if ne $factor 1.0 }}MPS_AGENT_THREAD_FACTOR: {{ toJson $factor | quote }}{{ end }}
{{- end }}

{{/* Of the values that a running reservation does not follow, so that `kubectl mps` can call it outdated. */}}
{{- define "mps-agent.settingsChecksum" -}}
{{- $reservation := omit .Values.reservation "failurePolicy" "disruptionBudget" -}}
{{- $enforcement := pick .Values.enforcement "driverTotals" "computeMode" -}}
{{- $tenants := pick .Values.tenants "headroom" "sharedShmSize" -}}
{{- $values := list $reservation $enforcement $tenants (include "mps-agent.threadFactor" .) .Values.selinux .Values.root .Values.node.kubeletDir -}}
{{ toJson $values | sha256sum | trunc 12 }}
{{- end }}

{{/* What a supervisor may do: see its tenants, tell them, and evict them only if that is on.
Takes (list $ SECTION). */}}
{{- define "mps-agent.supervisorRules" -}}
{{- $ := first . -}}
{{- $evicts := false -}}
{{- range append ((last .).pools | default list) (last .) -}}
{{- $env := include "mps-agent.supervisorEnv" (list $ .env) | fromJson -}}
{{- $evicts = or $evicts (ne (lower $env.MPS_AGENT_ON_VIOLATION) "report") -}}
{{- end -}}
pods: [list, watch]
events: [create]
{{- if $evicts }}
pods/eviction: [create]
{{- end }}
{{- end }}

{{/* Some clusters, such as GKE, allow this class only in a namespace that has a quota for it. */}}
{{- define "mps-agent.criticalQuota" -}}
hard: {pods: 1M}
scopeSelector:
  matchExpressions:
    - {scopeName: PriorityClass, operator: In, values: [system-node-critical]}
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
