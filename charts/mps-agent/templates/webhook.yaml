{{- if and (include "mps-agent.enabled" .) .Values.kai.enabled }}
{{- $name := include "mps-agent.name" (list . "webhook") }}
{{- $webhook := .Values.webhook }}
{{- if eq (int $webhook.port) (int $webhook.metricsPort) }}{{ fail "webhook.port and webhook.metricsPort are the same. Change one of them." }}{{ end }}
{{- $reservation := .Values.reservation }}
{{- $env := include "mps-agent.supervisorEnv" (list . $reservation.env) | fromJson }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "mps-agent.metadata" (list . "webhook") | nindent 2 }}
---
{{- /* It reads the last two to tell a pod that KAI has sent to a GPU from a forged review. */}}
{{- $rules := dict "events" (list "create") "pods" (list "get") "scheduling.run.ai:bindrequests" (list "get") }}
{{- if or .Values.nodeSelector .Values.hami.enabled }}{{ $_ := set $rules "nodes" (list "get") }}{{ end }}
{{ include "mps-agent.clusterRole" (list . "webhook" .Release.Namespace $name $rules) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ .Values.kai.namespace | quote }}
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ .Values.kai.namespace | quote }}
  labels: {{- include "mps-agent.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, namespace: {{ .Release.Namespace | quote }}, name: {{ $name }}}
---
apiVersion: v1
kind: Service
metadata: {{- include "mps-agent.metadata" (list . "webhook") | nindent 2 }}
spec:
  selector: {{- include "mps-agent.selector" "webhook" | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
    - {name: metrics, port: 9450, targetPort: metrics}
{{- if $webhook.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "mps-agent.metadata" (list . "webhook") | nindent 2 }}
spec:
  maxUnavailable: {{ toJson $webhook.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "mps-agent.selector" "webhook" | nindent 6 }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "mps-agent.metadata" (list . "webhook") | nindent 2 }}
spec:
  replicas: {{ .Values.webhook.replicas }}
  strategy:
    {{- /* On the host's network, a new pod may find no node whose ports are free until one has left. */}}
    rollingUpdate: {maxUnavailable: {{ if $webhook.hostNetwork }}1{{ else }}0{{ end }}}
  selector:
    matchLabels: {{- include "mps-agent.selector" "webhook" | nindent 6 }}
  template:
    {{- $annotations := dict "mps-agent.io/settings" (include "mps-agent.settingsChecksum" .) }}
    {{- if eq .Values.certificate.source "self" }}
    {{- /* A new pod has a new certificate at once. A running one waits a minute for the kubelet. */}}
    {{- $_ := set $annotations "checksum/ca" (get (include "mps-agent.selfCertificate" . | fromJson) "ca.crt" | sha256sum) }}
    {{- end }}
    {{- $values := merge (dict "nodeSelector" (dict "kubernetes.io/os" "linux")) $webhook }}
    {{- include "mps-agent.podTemplate" (dict "root" . "component" "webhook" "values" $values "annotations" $annotations) | nindent 4 }}
      {{- if $webhook.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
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
            - --port={{ $webhook.port }}
            - --metrics-port={{ $webhook.metricsPort }}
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
            - {{ printf "--kubelet-dir=%s" .Values.node.kubeletDir | quote }}
            - --shared-shm={{ .Values.tenants.sharedShm }}
            - --shared-shm-size={{ .Values.tenants.sharedShmSize }}
            {{- range .Values.image.pullSecrets }}
            - {{ printf "--pull-secret=%s" . | quote }}
            {{- end }}
            - --review-timeout={{ $webhook.timeoutSeconds }}
            {{- $kais := dict "app" "" .Values.kai.groupLabel "" "mps-agent.io/reservation" "" }}
            {{- $_ := include "mps-agent.beside" (list "reservation.podLabels" $reservation.podLabels $kais) }}
            {{- range list
              (list "node-selector" .Values.nodeSelector)
              (list "reservation-label" $reservation.podLabels)
              (list "reservation-annotation" $reservation.podAnnotations)
              (list "reservation-env" $env)
            }}
            {{- with include "mps-agent.pairs" . }}{{ trim . | nindent 12 }}{{ end }}
            {{- end }}
            - --reservation-env=MPS_AGENT_SETTINGS_CHECKSUM={{ include "mps-agent.settingsChecksum" . }}
            {{- if contains "SYS_ADMIN" (include "mps-agent.capabilities" $env) }}
            - --capability=SYS_ADMIN
            {{- end }}
            {{- if include "mps-agent.isOn" $env.MPS_AGENT_DRIVER_TOTALS }}
            - --mount-cgroups
            {{- end }}
            {{- if not .Values.tenants.threadLimit }}
            - --no-thread-limit
            {{- end }}
            {{- if .Values.hami.enabled }}
            - --hami
            {{- end }}
            {{- if .Values.selinux.enabled }}
            - {{ printf "--selinux-label=%s" .Values.selinux.label | quote }}
            {{- end }}
          {{- $live := dict "MPS_AGENT_LIVE_CONFIG_MAP" (include "mps-agent.name" (list . "reservation")) }}
          {{- with include "mps-agent.env" (list $live (include "mps-agent.threadLimitOptOut" . | fromYaml) (include "mps-agent.threadFactor" . | fromYaml) $webhook.env) }}
          env: {{- trim . | nindent 12 }}
          {{- end }}
          ports:
            - {name: https, containerPort: {{ $webhook.port }}}
            - {name: metrics, containerPort: {{ $webhook.metricsPort }}}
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
            secretName: {{ eq .Values.certificate.source "secret" | ternary .Values.certificate.secretName $name | quote }}
{{- end }}
