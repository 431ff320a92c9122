{{- if and (include "mps-agent.enabled" .) .Values.kai.enabled }}
# These pods may not have asked for MPS, so they must not depend on the webhook. Workloads are
# checked too, because a warning about their pods would reach only a controller.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "mps-agent.name" (list . "warnings") }}
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
      - {apiGroups: [apps], apiVersions: [v1], resources: [deployments, statefulsets, daemonsets], operations: [CREATE, UPDATE]}
      - {apiGroups: [batch], apiVersions: [v1], resources: [jobs, cronjobs], operations: [CREATE, UPDATE]}
  variables:
    - name: pod
      expression: >-
        request.kind.kind == "Pod" ? dyn(object) :
        request.kind.kind == "CronJob" ? dyn(object).spec.jobTemplate.spec.template : dyn(object).spec.template
    - name: annotations
      expression: variables.pod.?metadata.?annotations.orValue({})
    - name: labels
      expression: variables.pod.?metadata.?labels.orValue({})
    - name: decided
      expression: '"mps" in variables.annotations'
    - name: shares
      expression: {{ include "mps-agent.sharesAGpu" "variables.pod" | quote }}
    - name: scheduler
      expression: variables.pod.spec.?schedulerName.orValue("default-scheduler")
  validations:
    # The scheduler's name is a setting of KAI's, so any that sounds like it passes.
    - expression: >-
        variables.annotations[?"mps"].orValue("") != "true" ||
        variables.scheduler.contains("kai") || variables.scheduler.contains("runai")
      message: 'only KAI gives a pod with mps: "true" its GPU, so this one will not start. Set schedulerName: kai-scheduler.'
    # The webhook refuses such a pod, but a workload's owner would not hear of it.
    - expression: >-
        request.kind.kind == "Pod" || variables.annotations[?"mps"].orValue("") != "true" ||
        "gpu-memory.limit" in variables.annotations || !variables.annotations[?"gpu-memory"].orValue("").matches("^[0-9]{1,2}$")
      message: 'gpu-memory counts MiB, and a CUDA context alone can take 100, so these pods will be refused. 4 GiB is "4096".'
    {{- range $kind := list "annotation" "label" }}
    - expression: >-
        variables.decided || !variables.{{ $kind }}s.exists(k, k.lowerAscii() in ["mps", "mps-agent.io/mps"] &&
        (variables.shares ? variables.{{ $kind }}s[k].lowerAscii() != "false" : variables.{{ $kind }}s[k].lowerAscii() == "true"))
      message: 'the pod''s {{ $kind }} about MPS has no effect. Write the annotation mps: "true", in lower case.'
    {{- end }}
    - expression: variables.decided || !variables.shares || !object.metadata.?annotations.mps.hasValue()
      message: the annotation mps has no effect on a workload. Move it to the pod template.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "mps-agent.name" (list . "warnings") }}
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
spec:
  policyName: {{ include "mps-agent.name" (list . "warnings") }}
  validationActions: [Warn]
{{- end }}
