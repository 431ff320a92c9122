{{- if .Values.kai.enabled }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "mps-agent.metadata" (list . "webhook") | nindent 2 }}
---
{{- $rules := dict "events" (list "create") }}
{{- if or .Values.nodeSelector .Values.hami.enabled }}{{ $_ := set $rules "nodes" (list "get") }}{{ end }}
{{ include "mps-agent.clusterRole" (list . "webhook" .Release.Namespace "mps-agent-webhook" $rules) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: mps-agent-webhook
  namespace: {{ .Values.kai.namespace | quote }}
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: mps-agent-webhook
  namespace: {{ .Values.kai.namespace | quote }}
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: mps-agent-webhook}
subjects:
  - {kind: ServiceAccount, namespace: {{ .Release.Namespace | quote }}, name: mps-agent-webhook}
---
apiVersion: v1
kind: Service
metadata: {{- include "mps-agent.metadata" (list . "webhook") | nindent 2 }}
spec:
  selector: {{- include "mps-agent.selector" "webhook" | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
    - {name: metrics, port: 9450, targetPort: metrics}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "mps-agent.metadata" (list . "webhook") | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "mps-agent.selector" "webhook" | nindent 6 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "mps-agent.metadata" (list . "webhook") | nindent 2 }}
spec:
  replicas: {{ .Values.webhook.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {{- include "mps-agent.selector" "webhook" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "mps-agent.selector" "webhook" | nindent 8 }}
      annotations: {mps-agent.io/settings: {{ include "mps-agent.settingsChecksum" . | quote }}}
    spec:
      {{- include "mps-agent.pod" . | nindent 6 }}
      serviceAccountName: mps-agent-webhook
      priorityClassName: {{ .Values.webhook.priorityClassName | quote }}
      nodeSelector: {{ toJson .Values.webhook.nodeSelector }}
      tolerations: {{ toJson .Values.webhook.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "mps-agent.selector" "webhook" | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        {{- if not .Values.openshift.scc }}
        runAsUser: 65532
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: webhook
          {{- include "mps-agent.container" . | nindent 10 }}
          command: [mps-agent, webhook]
          args:
            - --port=8443
            - --metrics-port=9450
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            - {{ printf "--image=%s" (include "mps-agent.image" .) | quote }}
            - --pull-policy={{ .Values.image.pullPolicy }}
            - {{ printf "--root=%s" .Values.root | quote }}
            - --kai-namespace={{ .Values.kai.namespace }}
            - --kai-account={{ .Values.kai.serviceAccount }}
            - --kai-app={{ .Values.kai.appLabel }}
            - --group-label={{ .Values.kai.groupLabel }}
            - --grace-period={{ int .Values.reservation.gracePeriodSeconds }}
            - --reservation-cpu={{ .Values.reservation.limits.cpu }}
            - --reservation-memory={{ .Values.reservation.limits.memory }}
            {{- with include "mps-agent.reservationPriority" . }}
            - --priority-class={{ . }}
            {{- end }}
            {{- range .Values.image.pullSecrets }}
            - {{ printf "--pull-secret=%s" . | quote }}
            {{- end }}
            {{- range $key, $value := .Values.nodeSelector }}
            - {{ printf "--node-selector=%s=%v" $key $value | quote }}
            {{- end }}
            {{- range $name, $value := merge (deepCopy .Values.reservation.env) (include "mps-agent.enforcement" . | fromYaml) }}
            - {{ printf "--reservation-env=%s=%v" $name $value | quote }}
            {{- end }}
            - --reservation-env=MPS_AGENT_SETTINGS_CHECKSUM={{ include "mps-agent.settingsChecksum" . }}
            {{- if include "mps-agent.needsSysAdmin" . }}
            - --capability=SYS_ADMIN
            {{- end }}
            {{- if .Values.enforcement.driverTotals }}
            - --mount-cgroups
            {{- end }}
            {{- if eq (toString .Values.tenants.delivery) "csi" }}
            - --delivery=csi
            {{- end }}
            {{- if not .Values.tenants.threadLimit }}
            - --no-thread-limit
            {{- end }}
            {{- if .Values.tenants.sharedShm }}
            - --shared-shm
            {{- end }}
            {{- if .Values.hami.enabled }}
            - --hami
            {{- end }}
            {{- if .Values.selinux.enabled }}
            - {{ printf "--selinux-label=%s" .Values.selinux.label | quote }}
            {{- end }}
          ports:
            - {name: https, containerPort: 8443}
            - {name: metrics, containerPort: 9450}
          startupProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            timeoutSeconds: 5
          lifecycle:
            # Serve on until the API server has seen this pod leave the Service.
            preStop:
              sleep: {seconds: 3}
          resources: {{ toJson .Values.webhook.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - name: tls
          secret:
            secretName: {{ eq .Values.certificate.source "secret" | ternary .Values.certificate.secretName "mps-agent-webhook" | quote }}
{{- end }}
