{{- if include "mps-agent.enabled" . }}
{{- if eq (toString .Values.tenants.delivery) "csi" }}
{{- if not .Values.node.enabled }}{{ fail "tenants.delivery=csi needs node.enabled, since the node service is its driver" }}{{ end }}
{{- if .Values.selinux.enabled }}{{ fail "tenants.delivery=csi cannot be used with selinux.enabled: the runtime would label a group's directory for one pod alone" }}{{ end }}
{{- end }}
{{- if include "mps-agent.servesCsi" . }}
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: mps-agent.io
  labels:
    {{- include "mps-agent.labels" . | nindent 4 }}
    # Without this, OpenShift admits the driver's volumes only in privileged namespaces.
    security.openshift.io/csi-ephemeral-volume-profile: restricted
  {{- include "mps-agent.keptForCsi" . | nindent 2 }}
spec:
  attachRequired: false
  podInfoOnMount: true
  fsGroupPolicy: None
  volumeLifecycleModes: [Ephemeral]
{{- end }}
{{- if and .Values.kai.enabled (ne (toString .Values.tenants.delivery) "csi") }}
---
# Pod Security looks at a workload before the webhook has added the hostPath, and so lets it pass.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "mps-agent.name" (list . "pod-security") }}
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    namespaceSelector: {{ include "mps-agent.refusesHostPath" . }}
    resourceRules:
      - {apiGroups: [apps], apiVersions: [v1], resources: [deployments, replicasets, statefulsets, daemonsets], operations: [CREATE, UPDATE]}
      - {apiGroups: [batch], apiVersions: [v1], resources: [jobs, cronjobs], operations: [CREATE, UPDATE]}
  variables:
    - name: pod
      expression: 'request.kind.kind == "CronJob" ? dyn(object).spec.jobTemplate.spec.template : dyn(object).spec.template'
    - name: required
      expression: namespaceObject.metadata.?labels["mps-agent.io/mps"].orValue("") == "required"
  validations:
    - expression: >-
        variables.pod.?metadata.?annotations.mps.orValue("") != "true" &&
        !(variables.required && {{ include "mps-agent.sharesAGpu" "variables.pod" }})
      message: >-
        this namespace's Pod Security level refuses the hostPath that an MPS pod gets.
        Ask your administrator to set the mps-agent chart's tenants.delivery to csi.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "mps-agent.name" (list . "pod-security") }}
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
spec:
  policyName: {{ include "mps-agent.name" (list . "pod-security") }}
  validationActions: [Warn]
{{- end }}
{{- end }}
