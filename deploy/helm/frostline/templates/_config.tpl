{{/* A role's config file: the chart's own keys, then `config`, then the role's `config`. */}}
{{- define "frostline.config" -}}
{{- $all := .root.Values -}}
{{- $values := get $all .role -}}
{{- $config := dict
  "store" (required "set store, such as s3://bucket/prefix" $all.store)
  "admin" (dict "listen" (printf "%s:9644" $all.bindAddress))
  "logging" (dict "format" "json") -}}

{{- if eq .role "offloader" -}}
  {{- if not $all.cluster.bootstrap }}{{ fail "set cluster.bootstrap, or turn the offloader off" }}{{ end -}}
  {{- $_ := set $config "offload" (dict "from_cluster" true "rack" "${ZONE:-}") -}}
{{- end -}}
{{- if and (has .role (list "offloader" "maintain")) $all.cluster.bootstrap -}}
  {{- $_ := set $config "cluster" (deepCopy $all.cluster) -}}
{{- end -}}
{{- /* An emptyDir outlives a killed container, so that its unfinished uploads are aborted. */ -}}
{{- $_ := set $config "data_dir" "/var/lib/frostline/data" -}}
{{- if eq .role "maintain" }}{{ $_ := set $config "maintain" dict }}{{ end -}}

{{- if $values.port -}}
  {{- $service := printf "%s.%s.svc.%s" (include "frostline.name" .) .root.Release.Namespace $all.clusterDomain -}}
  {{- $_ := set $config "serve" (dict
    "listen" (printf "%s:%d" $all.bindAddress (int $values.port))
    "advertise" (printf "%s:%d" (default $service $values.advertise) (int $values.port))
    "cache_size" (printf "%dGiB" (int $values.cacheGiB))) -}}
{{- end -}}
{{- if eq .role "proxy" -}}
  {{- $_ := set $config.serve "upstream" $all.cluster.bootstrap -}}
  {{- $_ := set $config.serve "broker_ids" $values.brokerIds -}}
{{- end -}}

{{- $config = mergeOverwrite $config (deepCopy $all.config) (deepCopy $values.config) -}}
{{- if eq .role "proxy" -}}
  {{- if not $config.serve.upstream }}{{ fail "the proxy needs cluster.bootstrap, or proxy.config.serve.upstream" }}{{ end -}}
  {{- if not (or $values.brokerIds $config.serve.broker_host) }}{{ fail "list the brokers in proxy.brokerIds" }}{{ end -}}
{{- else if eq .role "listener" -}}
  {{- /* With brokers from the shared config, it would be a second proxy. */ -}}
  {{- $_ := unset $config.serve "upstream" -}}
{{- end -}}
{{- if regexMatch `"(password|client_secret)":` (toJson $config) -}}
  {{- fail "a config goes into a ConfigMap; list a Secret under secrets, and use password_file or client_secret_file" -}}
{{- end -}}
{{- include "frostline.wholeNumbers" $config -}}
{{- toToml $config -}}
{{- end }}

{{/* Helm reads each number as a float, which TOML would write as 4.0. Changes a map in place. */}}
{{- define "frostline.wholeNumbers" -}}
{{- $map := . -}}
{{- range $key, $value := $map -}}
  {{- if kindIs "slice" $value -}}
    {{- $items := list -}}
    {{- range $value -}}
      {{- $box := dict "item" . -}}
      {{- include "frostline.wholeNumbers" $box -}}
      {{- $items = append $items $box.item -}}
    {{- end -}}
    {{- $_ := set $map $key $items -}}
  {{- else if kindIs "map" $value -}}
    {{- include "frostline.wholeNumbers" $value -}}
  {{- else if and (kindIs "float64" $value) (eq (floor $value) $value) -}}
    {{- $_ := set $map $key (int64 $value) -}}
  {{- end -}}
{{- end -}}
{{- end }}
