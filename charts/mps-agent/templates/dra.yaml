{{- if and (include "mps-agent.enabled" .) (.Values.dra).enabled }}
{{- $dra := .Values.dra }}
{{- if not $dra.kubeletDir }}{{ fail "the values under dra are missing. Upgrade with --reset-then-reuse-values, not --reuse-values." }}{{ end }}
{{- $rules := include "mps-agent.supervisorRules" . | fromYaml }}
{{- $_ := set $rules "pods" (list "get" "list" "watch") }}
{{- $_ = set $rules "nodes" (list "get") }}
{{- $_ = set $rules "resource.k8s.io:resourceclaims" (list "get") }}
{{- $_ = set $rules "resource.k8s.io:resourceslices" (list "list" "watch" "create" "delete") }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "mps-agent.metadata" (list . "dra") | nindent 2 }}
---
{{ include "mps-agent.clusterRole" (list . "dra" .Release.Namespace (include "mps-agent.name" (list . "dra")) $rules) }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mps-agent.io
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
spec:
  selectors:
    - cel: {expression: device.driver == "mps-agent.io"}
---
# A request for several shares of such devices can crash the scheduler of Kubernetes 1.34.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "mps-agent.name" (list . "claims") }}
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      # The API server converts the older versions.
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceclaims, resourceclaimtemplates], operations: [CREATE]}
  variables:
    - name: requests
      expression: >-
        (request.kind.kind == "ResourceClaim" ? dyn(object).spec : dyn(object).spec.spec).?devices.?requests.orValue([])
  validations:
    - expression: >-
        variables.requests.all(each, (has(each.exactly) ? [each.exactly] : each.?firstAvailable.orValue([])).all(r,
        r.deviceClassName != "mps-agent.io" || r.?count.orValue(1) == 1 && r.?allocationMode.orValue("") != "All"))
      message: >-
        a request of the class mps-agent.io is for one device, since MPS serves a process from one GPU.
        Remove count and allocationMode, and give each container a request of its own.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "mps-agent.name" (list . "claims") }}
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
spec:
  policyName: {{ include "mps-agent.name" (list . "claims") }}
  validationActions: [Deny]
---
{{- $mounts := dict "cdi" (dict "hostPath" "/var/run/cdi" "type" "DirectoryOrCreate") }}
{{- $_ = set $mounts "plugins-registry" (dict "hostPath" (printf "%s/plugins_registry" $dra.kubeletDir)) }}
{{- $args := list (printf "--kubelet-dir=%s" $dra.kubeletDir) }}
{{ include "mps-agent.nodeAgent" (dict "root" . "component" "dra" "values" $dra "args" $args "mounts" $mounts) }}
{{- end }}
