{{- define "mps-agent.hook" }}
{{- $ := .root }}
- name: {{ .name }}.mps-agent.io
  admissionReviewVersions: [v1]
  sideEffects: NoneOnDryRun
  reinvocationPolicy: IfNeeded
  timeoutSeconds: {{ $.Values.webhook.timeoutSeconds }}
  failurePolicy: {{ .failurePolicy | default "Fail" }}
  clientConfig:
    service: {namespace: {{ $.Release.Namespace | quote }}, name: {{ include "mps-agent.name" (list $ "webhook") }}, path: {{ .path | default "/mutate" }}}
    {{- with .ca }}
    caBundle: {{ . }}
    {{- end }}
  rules:
    - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [{{ .operation | default "CREATE" }}]}
{{- end }}
{{- if and (include "mps-agent.enabled" .) .Values.kai.enabled }}
{{- $name := include "mps-agent.name" (list . "webhook") }}
{{- $certificate := .Values.certificate }}
{{- $ca := "" }}
{{- if eq $certificate.source "self" }}
{{- $data := include "mps-agent.selfCertificate" . | fromJson }}
{{- $ca = get $data "ca.crt" }}
apiVersion: v1
kind: Secret
metadata: {{- include "mps-agent.metadata" (list . "webhook") | nindent 2 }}
type: kubernetes.io/tls
data: {{- toYaml $data | nindent 2 }}
{{- else if eq $certificate.source "certManager" }}
{{- if not $certificate.issuerRef }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {{- include "mps-agent.metadata" (list . "webhook") | nindent 2 }}
spec:
  selfSigned: {}
---
{{- end }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "mps-agent.metadata" (list . "webhook") | nindent 2 }}
spec:
  secretName: {{ $name }}
  dnsNames: [{{ $name }}.{{ .Release.Namespace }}.svc]
  issuerRef: {{ $certificate.issuerRef | default (dict "name" $name) | toJson }}
  {{- if not $certificate.issuerRef }}
  # Its own CA: a renewal changes the caBundle before the pods have the new files.
  duration: 87600h
  {{- end }}
{{- else }}
{{- $_ := required "certificate.source=secret needs certificate.secretName" $certificate.secretName }}
{{- $ca = required "certificate.source=secret needs certificate.caBundle, the CA as PEM" $certificate.caBundle | b64enc }}
{{- end }}
---
{{- $common := dict "root" . "ca" $ca }}
{{- $label := .Values.kai.groupLabel }}
{{- $asks := include "mps-agent.asksForMps" . }}
{{- $shares := include "mps-agent.sharesAGpu" "object" }}
{{- $stamps := include "mps-agent.stamps" . }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  # Configurations run in name order. This one must precede KAI's, which names a ConfigMap after a
  # container's position, and HAMi's kai-resource-isolator, which must see our opt-out.
  name: 0-{{ include "mps-agent.fullname" . }}
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
  annotations:
    # Without this, AKS rewrites each namespaceSelector, and Helm 4's next upgrade conflicts.
    admissions.enforcer/disabled: "true"
  {{- if eq $certificate.source "certManager" }}
    cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/{{ $name }}
  {{- end }}
webhooks:
{{- include "mps-agent.hook" (merge (dict "name" "reservations" "failurePolicy" .Values.reservation.failurePolicy) $common) }}
  namespaceSelector:
    matchLabels: {kubernetes.io/metadata.name: {{ .Values.kai.namespace | quote }}}
  matchConditions:
    - name: is-a-reservation
      expression: >-
        object.metadata.?labels.app.orValue("") == {{ .Values.kai.appLabel | quote }} &&
        object.metadata.?labels[{{ $label | quote }}].hasValue()
{{- include "mps-agent.hook" (merge (dict "name" "required" "path" "/mutate/required") $common) }}
  namespaceSelector:
    matchLabels: {mps-agent.io/mps: required}
  matchConditions:
    - name: shares-a-gpu
      expression: {{ $shares | quote }}
{{- include "mps-agent.hook" (merge (dict "name" "tenants") $common) }}
  {{- with .Values.webhook.namespaceSelector }}
  namespaceSelector: {{ toJson . }}
  {{- end }}
  matchConditions:
    - name: asks-for-a-limit
      expression: {{ include "mps-agent.needsReview" . | quote }}
{{- include "mps-agent.hook" (merge (dict "name" "stamps" "operation" "UPDATE") $common) }}
  matchConditions:
    - name: is-unbound-and-ours
      expression: >-
        !has(oldObject.spec.nodeName) && ({{ $asks }} ||
        [object, oldObject].exists(p, {{ $stamps }}.exists(k, p.metadata.?annotations[k].hasValue())) ||
        object.spec.?volumes.orValue([]).exists(v, v.name == "mps-agent"))
    # The policy lets stamps change in just these writes, since the webhook then overwrites them.
    - name: gets-a-new-group
      expression: {{ include "mps-agent.hasOtherGroup" (list . "object" "oldObject") | quote }}
{{- end }}
