{{/* The data of the Secret for certificate.source=self, as JSON. The Secret, the caBundle and the
webhook's pods need the same certificate, so the first call keeps it in the render's context. */}}
{{- define "mps-agent.selfCertificate" -}}
{{- if not (hasKey . "mpsAgentCertificate") -}}
{{- $name := include "mps-agent.name" (list . "webhook") -}}
{{- $data := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict -}}
{{- if not (hasKey $data "ca.crt") -}}
{{- $authority := genCA "mps-agent" 3650 -}}
{{- $pair := genSignedCert $name nil (list (printf "%s.%s.svc" $name .Release.Namespace)) 3650 $authority -}}
{{- $data = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $pair.Cert) "tls.key" (b64enc $pair.Key) -}}
{{- end -}}
{{- $_ := set . "mpsAgentCertificate" $data -}}
{{- end -}}
{{ toJson .mpsAgentCertificate }}
{{- end }}

{{/* A repeatable option, once for each KEY=VALUE. Takes (list OPTION MAP...). */}}
{{- define "mps-agent.pairs" -}}
{{- range $key, $value := include "mps-agent.variables" (rest .) | fromJson }}
- {{ printf "--%s=%s=%s" (first $) $key $value | toJson }}
{{- end }}
{{- end }}
