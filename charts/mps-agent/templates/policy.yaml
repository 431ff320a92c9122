{{- if and (include "mps-agent.enabled" .) .Values.kai.enabled }}
{{- $stamps := include "mps-agent.stamps" . }}
# Runs inside the API server, so it holds while the webhook is down.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "mps-agent.fullname" . }}
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods, pods/ephemeralcontainers]
        operations: [UPDATE]
  matchConditions:
    - name: is-ours
      expression: >-
        object.spec.?volumes.orValue([]).exists(v, v.name == "mps-agent") ||
        [object, oldObject].exists(p, p.metadata.?annotations.mps.orValue("") == "true" ||
        {{- if .Values.hami.enabled }}
        {{ include "mps-agent.sharesAGpu" "p" }} ||
        {{- end }}
        {{ $stamps }}.exists(k, p.metadata.?annotations[k].hasValue()))
  variables:
    - name: gainsGroup
      expression: {{ include "mps-agent.hasOtherGroup" (list . "object" "oldObject") | quote }}
    - name: losesGroup
      expression: {{ include "mps-agent.hasOtherGroup" (list . "oldObject" "object") | quote }}
    - name: bound
      expression: has(oldObject.spec.nodeName)
    - name: isReservation
      expression: >-
        request.namespace == {{ .Values.kai.namespace | quote }} &&
        oldObject.spec.?serviceAccountName.orValue("") == {{ .Values.kai.serviceAccount | quote }}
    - name: before
      expression: oldObject.metadata.?annotations.orValue({})
    - name: after
      expression: object.metadata.?annotations.orValue({})
    - name: container
      expression: >-
        "/container." + variables.before[?"gpu-fraction-container-name"].orValue(object.spec.containers[0].name)
    # KAI's admission repeats each short annotation under the container's own key.
    - name: repeated
      expression: >-
        [["nvidia.com", ".gpu-memory.request", "gpu-memory", "Mi"],
        ["nvidia.com", ".gpu-memory.limit", "gpu-memory.limit", ""],
        ["kai.scheduler", ".gpu-memory.portion.limit", "gpu-fraction.limit", ""]]
        .map(form, [form[0] + variables.container + form[1], variables.before[?form[2]].orValue("none") + form[3]])
        .filter(pair, !(pair[0] in variables.before) && pair[0] in variables.after &&
        isQuantity(pair[1]) && isQuantity(variables.after[pair[0]]) &&
        quantity(pair[1]).compareTo(quantity(variables.after[pair[0]])) == 0)
        .map(pair, pair[0])
    # A fraction on a reservation closes its GPU to the scheduler.
    - name: changedKeys
      expression: >-
        (variables.before.filter(k, !(k in variables.after)) +
        variables.after.filter(k, variables.before[?k] != variables.after[?k]))
        .filter(k, {{ include "mps-agent.isRequestKey" . }} && !(k in variables.repeated) &&
        !(variables.isReservation && k == "gpu-fraction"))
    # KAI's binder may restate a fraction in MiB of the node's GPU.
    - name: changedSizes
      expression: >-
        variables.changedKeys.filter(k, k.startsWith("nvidia.com/") &&
        !variables.bound && variables.before[?"gpu-fraction"].orValue("") != "")
    - name: changedRequest
      expression: variables.changedKeys.filter(k, !(k in variables.changedSizes))
    - name: changedStamps
      expression: >-
        {{ $stamps }}.filter(k,
        object.metadata.?annotations[k] != oldObject.metadata.?annotations[k])
  validations:
    # From creation on: KAI places a pod by the request that it read, well before it labels it.
    - expression: variables.changedRequest.size() == 0
      messageExpression: >-
        "the annotation " + variables.changedRequest[0] +
        " cannot change, because the pod's GPU limits follow from it. Create a new pod."
    # The binder is known by its right to bind, since the name of its account is a setting of KAI's.
    - expression: >-
        variables.changedSizes.size() == 0 ||
        authorizer.group("").resource("pods").subresource("binding").namespace(request.namespace)
        .name(request.name).check("create").allowed()
      messageExpression: >-
        "only KAI's binder may write the annotation " + variables.changedSizes[0] +
        ", because the pod's GPU limits follow from it. Create a new pod."
    # A write that gives an unbound pod a group goes through the webhook, which overwrites them.
    - expression: variables.changedStamps.size() == 0 || !variables.bound && variables.gainsGroup
      messageExpression: >-
        "the annotation " + variables.changedStamps[0] +
        " cannot change, because only mps-agent writes it. Create a new pod."
    - expression: >-
        !variables.bound || !(variables.gainsGroup || variables.losesGroup &&
        oldObject.metadata.?annotations["mps-agent.io/group"].hasValue())
      message: a running pod's group label cannot change. Create a new pod.
    - expression: >-
        !variables.isReservation ||
        object.spec.containers.map(c, c.image) == oldObject.spec.containers.map(c, c.image)
      message: a reservation's image cannot change. It runs as root, and a restart kills every pod on its GPU.
    - expression: >-
        variables.isReservation || !object.spec.?ephemeralContainers.orValue([]).exists(c,
        c.?volumeMounts.orValue([]).exists(m, m.name == "mps-agent"))
      message: the mps-agent volume holds other pods' groups, and cannot be mounted for debugging.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "mps-agent.fullname" . }}
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
spec:
  policyName: {{ include "mps-agent.fullname" . }}
  validationActions: [Deny]
---
# The CSI driver and the agents trust a pod's stamps. The webhook takes them off each new pod, but
# a namespace can be excluded from it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "mps-agent.name" (list . "new-pods") }}
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  variables:
    # The webhook itself gives a new pod the stamp for HAMi-core.
    - name: stamps
      expression: >-
        {{ $stamps }}.filter(k,
        k != "mps-agent.io/hami-memory" && object.metadata.?annotations[k].hasValue())
  validations:
    - expression: variables.stamps.size() == 0
      messageExpression: >-
        "a new pod cannot have the annotation " + variables.stamps[0] +
        ", because only mps-agent writes it. Remove it."
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "mps-agent.name" (list . "new-pods") }}
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
spec:
  policyName: {{ include "mps-agent.name" (list . "new-pods") }}
  validationActions: [Deny]
{{- end }}
