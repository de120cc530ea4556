{{/* A template that is about one role takes (dict "root" $ "role" NAME). */}}

{{/* The alert rules find the scrape job by the word "frostline", so this always has it. */}}
{{- define "frostline.fullname" -}}
{{- $release := .Release.Name | replace "." "-" | trunc 30 | trimSuffix "-" -}}
{{- contains "frostline" $release | ternary $release (printf "%s-frostline" $release) -}}
{{- end }}

{{- define "frostline.name" -}}
{{ include "frostline.fullname" .root }}-{{ .role }}
{{- end }}

{{- define "frostline.selector" -}}
app.kubernetes.io/name: frostline
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
{{- with .role }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end }}

{{- define "frostline.labels" -}}
{{ include "frostline.selector" . }}
app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .root.Release.Service }}
{{- end }}

{{- define "frostline.metadata" -}}
name: {{ include "frostline.name" . }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "frostline.labels" . | nindent 2 }}
{{- end }}

{{/* The enabled roles, separated by commas. */}}
{{- define "frostline.roles" -}}
{{- $roles := list -}}
{{- range list "offloader" "maintain" "proxy" "listener" -}}
{{- if (get $.Values .).enabled }}{{ $roles = append $roles . }}{{ end -}}
{{- end -}}
{{- join "," $roles | required "enable at least one role" -}}
{{- end }}

{{/* The Kafka ports of a role, as a YAML list. */}}
{{- define "frostline.ports" -}}
{{- $values := get .root.Values .role -}}
{{- with $values.port }}
- { name: kafka, port: {{ int . }} }
{{- end }}
{{- range $values.brokerIds }}
{{- $port := add $values.port 1 . }}
{{- if gt $port 65535 }}{{ fail "proxy.port + 1 + a broker's id exceeds 65535; use config.serve.broker_host" }}{{ end }}
- { name: broker-{{ int . }}, port: {{ $port }} }
{{- end }}
{{- end }}
