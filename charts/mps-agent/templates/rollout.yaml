{{- if and (include "mps-agent.enabled" .) (or .Values.devicePlugin.enabled .Values.dra.enabled) }}
# Helm keeps a DaemonSet at OnDelete while it has a pod that cannot hand over. A render that does not
# see the cluster cannot, so this stops the rollout at such a pod instead. Argo CD applies it first.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "mps-agent.name" (list . "rollout") }}
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
  annotations: {argocd.argoproj.io/sync-wave: "-1"}
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote .Release.Namespace }}}
    objectSelector:
      matchExpressions:
        - {key: app.kubernetes.io/name, operator: In, values: [mps-agent]}
        - {key: app.kubernetes.io/component, operator: In, values: [device-plugin, dra]}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [DELETE]}
  matchConditions:
    - name: by-the-daemon-set
      expression: >-
        request.userInfo.username in
        ["system:serviceaccount:kube-system:daemon-set-controller", "system:kube-controller-manager"]
  validations:
    - expression: >-
        oldObject.status.?phase.orValue("") != "Running" ||
        oldObject.spec.containers[0].?env.orValue([]).exists(v, v.name == "MPS_AGENT_DAEMON_SET")
      message: >-
        this pod cannot hand over, so its deletion would end every MPS client on its node.
        Drain the node, and run `kubectl mps renew NODE --yes`.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "mps-agent.name" (list . "rollout") }}
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
  annotations: {argocd.argoproj.io/sync-wave: "-1"}
spec:
  policyName: {{ include "mps-agent.name" (list . "rollout") }}
  validationActions: [Deny]
{{- end }}
