{{- if and (include "mps-agent.enabled" .) (include "mps-agent.servesCsi" .) }}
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
