{{/*
What a node agent's pod needs to get its own GPUs, and to hand them on, as the JSON {env, mounts}.
Takes the dict of mps-agent.nodeAgent.
*/}}
{{- define "mps-agent.gpuAccess" -}}
{{- $own := .values -}}
{{- $strategy := $own.deviceListStrategy -}}
{{- $env := dict "NVIDIA_VISIBLE_DEVICES" "all" "MPS_AGENT_DEVICE_LIST_STRATEGY" $strategy -}}
{{- $mounts := dict -}}

{{- if has $strategy (list "auto" "cdi") -}}
{{- $_ := set $env "MPS_AGENT_CDI_KIND" $own.cdiKind -}}
{{- /* A missing directory has to be made, so /etc/cdi would stop the pod where /etc is read-only. */ -}}
{{- $dirs := $own.cdiDirs | default (eq $strategy "cdi" | ternary (list "/etc/cdi" "/var/run/cdi") (list "/var/run/cdi")) | uniq -}}
{{- /* The DRA driver mounts one itself, and writes to the last. */ -}}
{{- $written := (.mounts.cdi).hostPath -}}
{{- if $written }}{{ $dirs = without $dirs $written }}{{ end -}}
{{- range $index, $dir := $dirs -}}
{{- $_ = set $mounts (printf "cdi-%d" $index) (dict "hostPath" $dir "type" "DirectoryOrCreate" "readOnly" true) -}}
{{- end -}}
{{- $_ = set $env "MPS_AGENT_CDI_DIR" (append $dirs $written | compact | join " ") -}}
{{- end -}}

{{- if eq $strategy "volume-mounts" -}}
{{- /* Such a runtime ignores the variable in a pod without CAP_SYS_ADMIN, and reads this mount's name. */ -}}
{{- $_ := set $env "NVIDIA_VISIBLE_DEVICES" "/var/run/nvidia-container-devices" -}}
{{- $_ = set $mounts "all-gpus" (dict "hostPath" "/dev/null" "mountPath" "/var/run/nvidia-container-devices/all" "type" "CharDevice" "readOnly" true) -}}
{{- end -}}

{{- if eq $strategy "device-nodes" -}}
{{- if not $own.driverDir }}{{ fail (printf "deviceListStrategy=device-nodes (%s) gives containers the node's driver. Name its directory in driverDir." .component) }}{{ end -}}
{{- $_ := set $env "MPS_AGENT_DRIVER_DIR" $own.driverDir -}}
{{- end -}}
{{- with $own.driverDir }}{{ $_ := set $mounts "driver" (dict "hostPath" . "mountPath" "/usr/local/nvidia" "readOnly" true) }}{{ end -}}
{{ dict "env" $env "mounts" $mounts | toJson }}
{{- end }}
