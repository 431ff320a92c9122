{{- /* Takes (list $ KIND NAMESPACE SUFFIX SUBJECTS RULES). Without subjects there is no binding. */}}
{{- define "mps-agent.access" }}
{{- $ := first . }}
{{- $kind := index . 1 }}
{{- $metadata := dict "name" (include "mps-agent.name" (list $ (index . 3))) "labels" (include "mps-agent.labels" $ | fromYaml) }}
{{- with index . 2 }}{{ $_ := set $metadata "namespace" . }}{{ end }}
{{- if eq (index . 3) "closer" }}{{ $_ := merge $metadata (include "mps-agent.keptForCsi" $ | fromYaml) }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{ toJson $metadata }}
rules: {{ toJson (last .) }}
{{- with index . 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ toJson $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $metadata.name }}}
subjects: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "mps-agent.accessRules" }}
# To find agents and tenants, and to explain a pod.
cluster:
  - {apiGroups: [""], resources: [pods], verbs: [get, list]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
  # To tell why a pod has no node.
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims, resourceclaimtemplates, resourceslices], verbs: [get, list]}
  # To see whether KAI's settings let a pod share a GPU.
  - {apiGroups: [kai.scheduler], resources: [configs], verbs: [list]}
  - {apiGroups: [scheduling.run.ai], resources: [queues], verbs: [list]}
# To ask the node services, and to see which agents are outdated and whether there is a webhook.
nodes:
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get]}
  - {apiGroups: [apps], resources: [controllerrevisions, deployments], verbs: [list]}
# No API serves the second rule of these three. It marks its holders for the policy below.
request:
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
  - {apiGroups: [mps-agent.io], resources: [requests], verbs: [create]}
close:
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
  - {apiGroups: [mps-agent.io], resources: [closures], verbs: [create]}
answer:
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
  - {apiGroups: [mps-agent.io], resources: [answers], verbs: [create]}
  # For a deleted pod to learn whether another will follow it.
  - {apiGroups: [apps], resources: [daemonsets], verbs: [get, list]}
renew:
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
{{- end }}

{{- if include "mps-agent.enabled" . }}
{{- $rules := include "mps-agent.accessRules" . | fromYaml }}
{{- $here := .Release.Namespace }}
{{- $access := .Values.access | default dict }}
{{- $operators := $access.operators | default list }}
{{- $renewers := $access.renewers | default list }}
{{- $viewers := concat ($access.viewers | default list) $operators $renewers }}
{{- $namespaces := list $here }}
{{- if include "mps-agent.servesCsi" . }}{{ $namespaces = append $namespaces .Values.kai.namespace | uniq }}{{ end }}
{{- include "mps-agent.access" (list . "ClusterRole" "" "viewer" $viewers $rules.cluster) }}
{{- include "mps-agent.access" (list . "ClusterRole" "" "renewer" $renewers $rules.renew) }}
{{- /* `status --cluster` also works under `kubectl exec` in a node service. */}}
{{- $viewers = append $viewers (dict "kind" "ServiceAccount" "namespace" $here "name" (include "mps-agent.name" (list . "node"))) }}
{{- include "mps-agent.access" (list . "Role" $here "viewer" $viewers $rules.nodes) }}
{{- range $namespaces }}
{{- include "mps-agent.access" (list $ "Role" . "operator" $operators $rules.request) }}
{{- end }}
{{- $agents := list }}
{{- range $component, $on := dict "device-plugin" .Values.devicePlugin.enabled "dra" .Values.dra.enabled "node" true }}
{{- if $on }}{{ $agents = append $agents (dict "kind" "ServiceAccount" "namespace" $here "name" (include "mps-agent.name" (list $ $component))) }}{{ end }}
{{- end }}
{{- include "mps-agent.access" (list . "Role" $here "answers" $agents $rules.answer) }}
{{- /* The node service outlasts an uninstall, and must still be able to open what it has closed. */}}
{{- if include "mps-agent.servesCsi" . }}
{{- $closers := $renewers }}
{{- range list "node" "webhook" }}
{{- $closers = append $closers (dict "kind" "ServiceAccount" "namespace" $here "name" (include "mps-agent.name" (list $ .))) }}
{{- end }}
{{- include "mps-agent.access" (list . "Role" .Values.kai.namespace "closer" $closers $rules.close) }}
{{- end }}
---
# RBAC cannot grant one annotation, and the right to patch a root pod's image is root on its node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "mps-agent.name" (list . "requests") }}
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
  {{- include "mps-agent.keptForCsi" . | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson $namespaces }}}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}
  variables:
    - name: asks
      expression: >-
        authorizer.group("mps-agent.io").resource("requests").namespace(request.namespace)
        .check("create").allowed()
    - name: answers
      expression: >-
        authorizer.group("mps-agent.io").resource("answers").namespace(request.namespace)
        .check("create").allowed()
    - name: closes
      expression: >-
        authorizer.group("mps-agent.io").resource("closures").namespace(request.namespace)
        .check("create").allowed()
    # Whoever may create pods here, as an administrator may, gains nothing by changing one.
    - name: exempt
      expression: >-
        !(variables.asks || variables.answers || variables.closes) ||
        authorizer.group("").resource("pods").namespace(request.namespace).check("create").allowed()
    # An agent takes its deleted pod out of the DaemonSet by changing this one label.
    - name: stepsOut
      expression: >-
        variables.answers && has(oldObject.metadata.deletionTimestamp) &&
        object.metadata.?labels["app.kubernetes.io/component"].orValue("") == "replaced-agent" &&
        [object, oldObject].all(p, p.metadata.?labels.orValue({}).all(k,
        k == "app.kubernetes.io/component" || object.metadata.?labels[k] == oldObject.metadata.?labels[k]))
    # That pod then has no controller, and must not keep the cluster autoscaler from its node.
    - name: freesNode
      expression: >-
        variables.answers && has(oldObject.metadata.deletionTimestamp) &&
        object.metadata.?annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"].orValue("") == "true"
  validations:
    - expression: >-
        variables.exempt ||
        object.spec == oldObject.spec &&
        (object.metadata.?labels == oldObject.metadata.?labels || variables.stepsOut) &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        object.metadata.?generateName == oldObject.metadata.?generateName &&
        [object, oldObject].all(p, p.metadata.?annotations.orValue({}).all(k,
        variables.asks && k.startsWith("request.mps-agent.io/") ||
        variables.answers && (k.startsWith("answer.mps-agent.io/") || k == "mps-agent.io/port-key") ||
        variables.closes && (k.startsWith("close.mps-agent.io/") || k == "gpu-fraction") ||
        k == "cluster-autoscaler.kubernetes.io/safe-to-evict" && variables.freesNode ||
        object.metadata.?annotations[k] == oldObject.metadata.?annotations[k]))
      message: >-
        mps-agent's roles may change only a pod's annotations: request.mps-agent.io/GROUP for an
        operator, answer.mps-agent.io/GROUP for an agent, and those that close a GPU.
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "mps-agent.name" (list . "requests") }}
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
  {{- include "mps-agent.keptForCsi" . | nindent 2 }}
spec:
  policyName: {{ include "mps-agent.name" (list . "requests") }}
  validationActions: [Deny]
{{- end }}
