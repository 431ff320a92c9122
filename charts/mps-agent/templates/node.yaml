{{- if include "mps-agent.enabled" . }}
{{- $csi := include "mps-agent.servesCsi" . }}
{{- $kubelet := .Values.node.kubeletDir }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "mps-agent.metadata" (list . "node") | nindent 2 }}
  {{- include "mps-agent.keptForCsi" . | nindent 2 }}
---
{{- $rules := dict "pods" (list "get" "list" "watch") "events" (list "create") }}
{{- /* `doctor --cluster` in this pod checks KAI's mode. */}}
{{- if .Values.kai.enabled }}{{ $_ := set $rules "kai.scheduler:configs" (list "list") }}{{ end }}
{{- /* `capacity --models` reads the size of GPUs that KAI has not shared yet. */}}
{{- if $csi }}{{ $_ := set $rules "nodes" (list "list") }}{{ end }}
{{- $onViolation := get (.Values.node.env | default dict) "MPS_AGENT_ON_VIOLATION" | default (include "mps-agent.onViolation" .) | lower }}
{{- if and $csi (ne $onViolation "report") (not (contains "no_reservation=report" $onViolation)) }}{{ $_ := set $rules "pods/eviction" (list "create") }}{{ end }}
{{ include "mps-agent.clusterRole" (list . "node" .Release.Namespace (include "mps-agent.name" (list . "node")) $rules) }}
---
apiVersion: v1
kind: ResourceQuota
metadata: {{- include "mps-agent.metadata" (list . "node") | nindent 2 }}
  {{- include "mps-agent.keptForCsi" . | nindent 2 }}
spec: {{- include "mps-agent.criticalQuota" . | nindent 2 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "mps-agent.metadata" (list . "node") | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "mps-agent.selector" "node" | nindent 4 }}
  ports:
    - {name: metrics, port: {{ .Values.node.port }}, targetPort: metrics}
---
# It also keeps the image on the node: KAI's binder gives a new reservation only 40 s.
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "mps-agent.metadata" (list . "node") | nindent 2 }}
  {{- include "mps-agent.keptForCsi" . | nindent 2 }}
spec:
  updateStrategy:
    rollingUpdate: {maxUnavailable: 25%}
  selector:
    matchLabels: {{- include "mps-agent.selector" "node" | nindent 6 }}
  template:
    {{- $values := merge (include "mps-agent.whereModesRun" . | fromJson) .Values.node }}
    {{- include "mps-agent.podTemplate" (dict "root" . "component" "node" "values" $values) | nindent 4 }}
      containers:
        - name: node
          {{- include "mps-agent.container" . | nindent 10 }}
          command: [mps-agent, node, --port={{ .Values.node.port }}]
          {{- if $csi }}
          args: [--csi, {{ printf "--kubelet-dir=%s" $kubelet | quote }}]
          {{- end }}
          # As variables, so that commands under `kubectl exec` get them too.
          env:
            {{- $defaults := dict "MPS_AGENT_ROOT" .Values.root "MPS_AGENT_GROUP_LABEL" .Values.kai.groupLabel "MPS_AGENT_KAI_NAMESPACE" .Values.kai.namespace }}
            {{- if $csi }}{{ $_ := set $defaults "MPS_AGENT_ON_VIOLATION" $onViolation }}{{ end }}
            {{- include "mps-agent.env" (list $defaults .Values.node.env) | trim | nindent 12 }}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            - {name: MPS_AGENT_PORT_KEY, valueFrom: {fieldRef: {fieldPath: "metadata.annotations['mps-agent.io/port-key']"}}}
          ports:
            - {name: metrics, containerPort: {{ .Values.node.port }}}
          # A restart of this container disturbs no client.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
            periodSeconds: 15
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 10
          resources: {{ toJson .Values.node.resources }}
          securityContext:
            # Root owns agent.sock and the groups.
            runAsUser: 0
            capabilities: {drop: [ALL], add: [DAC_OVERRIDE]}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            {{- if .Values.selinux.enabled }}
            seLinuxOptions: {type: spc_t}
            {{- end }}
          volumeMounts:
            - {name: root, mountPath: {{ .Values.root | quote }}}
            {{- if $csi }}
            - {name: pods, mountPath: {{ printf "%s/pods" $kubelet | quote }}}
            - {name: plugins-registry, mountPath: {{ printf "%s/plugins_registry" $kubelet | quote }}}
            {{- end }}
      volumes:
        {{- if $csi }}
        - name: pods
          hostPath: {path: {{ printf "%s/pods" $kubelet | quote }}, type: Directory}
        - name: plugins-registry
          hostPath: {path: {{ printf "%s/plugins_registry" $kubelet | quote }}, type: Directory}
        {{- end }}
        - name: root
          hostPath: {path: {{ .Values.root | quote }}, type: DirectoryOrCreate}
{{- end }}
