{{- $all := dict "root" . }}
{{- with .Values.podMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "frostline.fullname" $ }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- merge (include "frostline.labels" $all | fromYaml) .labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "frostline.selector" $all | nindent 6 }}
  podMetricsEndpoints:
    - { port: frostline-admin, interval: {{ quote .interval }} }
{{- end }}
{{- end }}
{{- with .Values.prometheusRule }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "frostline.fullname" $ }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- merge (include "frostline.labels" $all | fromYaml) .labels | toYaml | nindent 4 }}
spec:
  {{- $.Files.Get "files/alerts.yml" | nindent 2 }}
{{- end }}
{{- end }}
