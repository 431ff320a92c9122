{{- if and (include "mps-agent.enabled" .) .Values.dra.enabled }}
{{- $rules := include "mps-agent.supervisorRules" (list . .Values.dra) | fromYaml }}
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
# The driver refuses the same claims, but only when their pod starts.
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
    - name: devices
      expression: >-
        (request.kind.kind == "ResourceClaim" ? dyn(object).spec : dyn(object).spec.spec).?devices.orValue({})
    # For each request, what it asks for: one thing, or the choices of a firstAvailable.
    - name: choices
      expression: >-
        variables.devices.?requests.orValue([]).map(each, has(each.exactly) ? [each.exactly] : each.?firstAvailable.orValue([]))
    - name: ours
      expression: variables.choices.map(each, each.filter(r, r.deviceClassName == "mps-agent.io"))
    - name: parameters
      expression: >-
        variables.devices.?config.orValue([]).filter(c, c.?opaque.?driver.orValue("") == "mps-agent.io").map(c, c.opaque.parameters)
  validations:
    - expression: >-
        variables.ours.all(each, each.all(r, r.?allocationMode.orValue("") != "All" &&
        (r.?count.orValue(1) == 1 || !r.?capacity.?requests.hasValue())))
      message: >-
        a share is of one device, since MPS serves a process from one GPU. For several whole GPUs, leave out
        capacity and allocationMode. For a share, leave out count.
    {{- if semverCompare "<1.35.0-0" .Capabilities.KubeVersion.Version }}
    - expression: variables.ours.all(each, each.all(r, r.?count.orValue(1) == 1))
      message: >-
        a request for more than one device can crash the scheduler of Kubernetes 1.34.
        For several whole GPUs, write one request for each.
    {{- end }}
    - expression: variables.ours.all(each, each.all(r, r.?capacity.?requests.orValue({}).all(key, key in ["memory", "threads"])))
      message: no GPU would ever match, since the only capacities of the class mps-agent.io are memory and threads.
    - expression: variables.parameters.all(given, given.all(key, key in ["processes", "priority", "threadLimit", "apiVersion", "kind"]))
      message: >-
        the parameters of the driver mps-agent.io are processes, priority and threadLimit.
        Ask for memory with capacity.requests, as in {memory: 3Gi}.
    {{- if and .Values.tenants.threadLimit (not .Values.tenants.threadLimitOptOut) }}
    - expression: variables.parameters.all(given, string(given.?threadLimit.orValue(true)).lowerAscii() != "false")
      message: >-
        this cluster does not let a claim turn threadLimit off. Remove that parameter, or ask an
        administrator to set the chart's tenants.threadLimitOptOut.
    {{- end }}
    - expression: >-
        variables.ours.all(each, each.all(r,
        !quantity(string(r.?capacity.?requests.?memory.orValue("100Mi"))).isLessThan(quantity("100Mi"))))
      message: >-
        a request of the class mps-agent.io has less memory than the 100Mi that a CUDA context can take.
        Give memory a unit, as in "4000Mi": a bare number counts bytes.
    # Another driver's config must apply to a request or a choice of another class.
    - expression: >-
        variables.ours.all(each, size(each) == 0) || variables.devices.?config.orValue([]).all(config,
        config.?opaque.?driver.orValue("") == "mps-agent.io" || variables.devices.requests.exists(each,
        (has(each.exactly) ? [each.exactly] : each.firstAvailable).exists(r, r.deviceClassName != "mps-agent.io" &&
        config.?requests.orValue([each.name]).exists(name, name == each.name || name == string(each.name) + "/" + string(r.?name.orValue(""))))))
      message: >-
        mps-agent does not read another driver's config, so it would not set the share.
        Remove it, and ask with capacity.requests, as in {memory: 3Gi}.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "mps-agent.name" (list . "claims") }}
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
spec:
  policyName: {{ include "mps-agent.name" (list . "claims") }}
  validationActions: [Deny]
{{- range $pool := (include "mps-agent.pools" (list . "dra") | fromJson).pools }}
---
{{- $mounts := dict "cdi" (dict "hostPath" "/var/run/cdi" "type" "DirectoryOrCreate") }}
{{- $_ = set $mounts "plugins-registry" (dict "hostPath" (printf "%s/plugins_registry" $pool.values.kubeletDir)) }}
{{- $args := list (printf "--kubelet-dir=%s" $pool.values.kubeletDir) }}
{{- $env := include "mps-agent.threadLimitOptOut" $ | fromYaml }}
{{ include "mps-agent.nodeAgent" (dict "root" $ "component" "dra" "pool" $pool.name "values" $pool.values "args" $args "env" $env "mounts" $mounts) }}
{{- end }}
{{- end }}
