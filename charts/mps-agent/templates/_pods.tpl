{{/* What every pod of the chart has in its spec. */}}
{{- define "mps-agent.pod" -}}
{{/* Service links would set variables that read as options, such as MPS_AGENT_WEBHOOK_PORT. */ -}}
enableServiceLinks: false
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "mps-agent.container" -}}
image: {{ include "mps-agent.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/*
A workload's pod template, up to the settings that all components share. The caller goes on with
the rest of `spec`. Takes a dict:
  root          $
  component     its label, and the end of its service account's name
  values        its podLabels, podAnnotations, nodeSelector, affinity, tolerations, priorityClassName
  annotations   optional: the chart's own
*/}}
{{- define "mps-agent.podTemplate" -}}
{{- $ := .root -}}
{{- $selector := include "mps-agent.selector" .component | fromYaml -}}
{{- $labels := include "mps-agent.beside" (list (printf "podLabels (%s)" .component) .values.podLabels $selector) | fromJson -}}
{{- $annotations := include "mps-agent.beside" (list (printf "podAnnotations (%s)" .component) .values.podAnnotations (.annotations | default dict)) | fromJson -}}
metadata:
  labels: {{- mergeOverwrite (dict) ($.Values.commonLabels | default dict) $labels | toYaml | nindent 4 }}
  {{- with $annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- include "mps-agent.pod" $ | nindent 2 }}
  serviceAccountName: {{ include "mps-agent.name" (list $ .component) }}
  {{- range $key, $value := pick .values "nodeSelector" "affinity" "tolerations" "priorityClassName" }}
  {{- with $value }}
  {{ $key }}: {{ toJson . }}
  {{- end }}
  {{- end }}
{{- end }}

{{/* Takes a list of maps of variables, and gives one JSON map of strings. Later maps win. */}}
{{- define "mps-agent.variables" -}}
{{- $all := dict -}}
{{- range . -}}
{{- range $name, $value := . -}}
{{- /* toString would write a million as 1e+06. */ -}}
{{- $_ := set $all $name (kindIs "string" $value | ternary $value (toJson $value)) -}}
{{- end -}}
{{- end -}}
{{ toJson $all }}
{{- end }}

{{/* The same, as the items of a container's `env`. */}}
{{- define "mps-agent.env" -}}
{{- range $name, $value := include "mps-agent.variables" . | fromJson }}
- {name: {{ quote $name }}, value: {{ toJson $value }}}
{{- end }}
{{- end }}
