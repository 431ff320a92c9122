{{- if .Values.kai.enabled }}
{{- $label := .Values.kai.groupLabel | quote }}
# Runs inside the API server, so it holds while the webhook is down.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: mps-agent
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
        p.metadata.?annotations["mps-agent.io/group"].hasValue() ||
        p.metadata.?annotations["mps-agent.io/hami-memory"].hasValue())
  variables:
    - name: group
      expression: object.metadata.?labels[{{ $label }}].orValue("")
    - name: oldGroup
      expression: oldObject.metadata.?labels[{{ $label }}].orValue("")
    - name: bound
      expression: has(oldObject.spec.nodeName)
    - name: isReservation
      expression: >-
        request.namespace == {{ .Values.kai.namespace | quote }} &&
        oldObject.spec.?serviceAccountName.orValue("") == {{ .Values.kai.serviceAccount | quote }}
    - name: changed
      expression: >-
        ["mps", "gpu-fraction", "gpu-memory", "gpu-fraction-num-devices",
        "gpu-fraction-container-name", "mps-agent.io/group", "mps-agent.io/pinned-memory",
        "mps-agent.io/thread-percentage", "mps-agent.io/hami-memory"].filter(k,
        object.metadata.?annotations[k].orValue("") != oldObject.metadata.?annotations[k].orValue(""))
  validations:
    # Also between KAI's label and its Binding, when the stamps are there already.
    - expression: >-
        variables.changed.size() == 0 ||
        !(variables.bound || variables.group != "" && variables.group == variables.oldGroup)
      messageExpression: >-
        "the annotation " + variables.changed[0] +
        " cannot change once the pod has a GPU. Create a new pod."
    - expression: >-
        !variables.bound || variables.group == variables.oldGroup ||
        !oldObject.metadata.?annotations["mps-agent.io/group"].hasValue()
      message: a running MPS pod's group label cannot change. Create a new pod.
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
  name: mps-agent
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
spec:
  policyName: mps-agent
  validationActions: [Deny]
{{- end }}
