{{- if .Values.kai.enabled }}
{{- $stamps := include "mps-agent.stamps" . }}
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
        {{- if .Values.hami.enabled }}
        ["gpu-fraction", "gpu-memory"].exists(k, p.metadata.?annotations[k].hasValue()) ||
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
    - name: changedRequest
      expression: >-
        ["mps", "gpu-fraction", "gpu-memory", "gpu-fraction-num-devices",
        "gpu-fraction-container-name"].filter(k,
        object.metadata.?annotations[k] != oldObject.metadata.?annotations[k])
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
  name: mps-agent
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
spec:
  policyName: mps-agent
  validationActions: [Deny]
{{- end }}
