{{- if include "mps-agent.enabled" . }}
{{- $accounts := list (printf "system:serviceaccount:%s:%s" .Values.kai.namespace .Values.kai.serviceAccount) }}
{{- range list "device-plugin" "dra" "node" }}
{{- $accounts = append $accounts (printf "system:serviceaccount:%s:%s" $.Release.Namespace (include "mps-agent.name" (list $ .))) }}
{{- end }}
# RBAC grants the right to evict for all pods or for none. This narrows it to the pods on an agent's
# own node that have a GPU, or are the chart's. An Eviction has only its pod's name, so the policy
# gets each pod of that namespace as a parameter, and looks at the one that is meant.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "mps-agent.name" (list . "evictions") }}
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
  {{- include "mps-agent.keptForCsi" . | nindent 2 }}
spec:
  # Otherwise, all evictions in the cluster would fail while an API server loads the pods.
  failurePolicy: Ignore
  paramKind: {apiVersion: v1, kind: Pod}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/eviction], operations: [CREATE]}
  matchConditions:
    - name: an-agent-evicts-this-pod
      expression: >-
        request.userInfo.username in {{ toJson $accounts }} && params.metadata.name == request.name
  variables:
    # The token of a pod names its node.
    - name: nodes
      expression: request.userInfo.?extra["authentication.kubernetes.io/node-name"].orValue([])
    - name: labels
      expression: params.metadata.?labels.orValue({})
  validations:
    - expression: variables.nodes.all(node, node == params.spec.?nodeName.orValue(""))
      message: an mps-agent may evict only pods on its own node.
      reason: Forbidden
    - expression: >-
        {{ .Values.kai.groupLabel | quote }} in variables.labels ||
        variables.labels[?"app.kubernetes.io/name"].orValue("") == "mps-agent" ||
        params.spec.?resourceClaims.orValue([]).size() > 0 ||
        (params.spec.containers + params.spec.?initContainers.orValue([])).exists(c,
        c.?resources.?limits.orValue({}).exists(name, name.contains("/")))
      message: an mps-agent may evict only pods that have a GPU.
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "mps-agent.name" (list . "evictions") }}
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
  {{- include "mps-agent.keptForCsi" . | nindent 2 }}
spec:
  policyName: {{ include "mps-agent.name" (list . "evictions") }}
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  validationActions: [Deny]
{{- end }}
