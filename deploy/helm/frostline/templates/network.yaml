{{- range $role := include "frostline.roles" . | splitList "," }}
{{- $this := dict "root" $ "role" $role }}
{{- $values := get $.Values $role }}
{{- $ports := include "frostline.ports" $this | fromYamlArray }}
{{- if $ports }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "frostline.metadata" $this | nindent 2 }}
  annotations:
    {{- toYaml $values.service.annotations | nindent 4 }}
spec:
  type: {{ $values.service.type }}
  selector:
    {{- include "frostline.selector" $this | nindent 4 }}
  ports:
    {{- toYaml $ports | nindent 4 }}
{{- end }}
{{- with $.Values.networkPolicy }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "frostline.metadata" $this | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "frostline.selector" $this | nindent 6 }}
  policyTypes: [Ingress{{ if .egress }}, Egress{{ end }}]
  {{- /* A rule with an empty `from` would admit everyone, so it is left out. */}}
  {{- $ingress := list }}
  {{- with .monitoring }}
  {{- $ingress = append $ingress (dict "from" . "ports" (list (dict "port" 9644))) }}
  {{- end }}
  {{- if and $ports .clients }}
  {{- $open := list }}
  {{- range $ports }}{{ $open = append $open (pick . "port") }}{{ end }}
  {{- $ingress = append $ingress (dict "from" .clients "ports" $open) }}
  {{- end }}
  ingress:
    {{- toYaml $ingress | nindent 4 }}
  {{- with .egress }}
  egress:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
