{{/* A role's pod template. */}}
{{- define "frostline.pod" -}}
{{- $values := get .root.Values .role -}}
metadata:
  labels:
    {{- merge (include "frostline.labels" . | fromYaml) $values.pod.labels | toYaml | nindent 4 }}
  annotations:
    {{- $checksum := dict "checksum/config" (include "frostline.config" . | sha256sum) }}
    {{- merge $checksum $values.pod.annotations | toYaml | nindent 4 }}
spec:
  {{- mergeOverwrite (include "frostline.podSpec" . | fromYaml) (deepCopy $values.pod.spec) | toYaml | nindent 2 }}
{{- end }}

{{- define "frostline.podSpec" -}}
{{- $all := .root.Values -}}
{{- $values := get $all .role -}}
{{- $secrets := concat $all.secrets $values.secrets | uniq -}}
{{- $command := get (dict "offloader" "offload" "maintain" "maintain") .role | default "serve" -}}
serviceAccountName: {{ include "frostline.name" . }}
enableServiceLinks: false
{{- /* A proxy serves on for serve.shutdown_delay, and then waits up to serve.shutdown_timeout. */}}
terminationGracePeriodSeconds: 40
{{- with $all.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
securityContext:
  runAsUser: 1000
  runAsGroup: 1000
  runAsNonRoot: true
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
topologySpreadConstraints:
  {{- range list "topology.kubernetes.io/zone" "kubernetes.io/hostname" }}
  - topologyKey: {{ . }}
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "frostline.selector" $ | nindent 8 }}
  {{- end }}
containers:
  - name: frostline
    {{- $repository := required "set image.repository to your build of deploy/Dockerfile" $all.image.repository }}
    image: {{ printf "%s:%s" $repository (default .root.Chart.AppVersion $all.image.tag) | quote }}
    imagePullPolicy: {{ $all.image.pullPolicy }}
    args: [{{ $command }}, --config, /etc/frostline/config/frostline.toml]
    env:
      {{- $env := mergeOverwrite (deepCopy $all.env) $values.env }}
      {{- if not (hasKey $env "ZONE") }}
      - name: ZONE
        valueFrom:
          fieldRef: { fieldPath: "metadata.labels['topology.kubernetes.io/zone']" }
      {{- end }}
      {{- range $name, $value := $env }}
      - { name: {{ quote $name }}, value: {{ quote $value }} }
      {{- end }}
    {{- with concat $all.envFromSecrets $values.envFromSecrets }}
    envFrom:
      {{- range . }}
      - secretRef: { name: {{ quote . }} }
      {{- end }}
    {{- end }}
    ports:
      - { name: frostline-admin, containerPort: 9644 }
      {{- range include "frostline.ports" . | fromYamlArray }}
      - { name: {{ .name }}, containerPort: {{ int .port }} }
      {{- end }}
    readinessProbe:
      httpGet: { path: /readyz, port: frostline-admin }
      periodSeconds: 2
      timeoutSeconds: 2
    livenessProbe:
      httpGet: { path: /healthz, port: frostline-admin }
      timeoutSeconds: 5
      failureThreshold: 6
    resources:
      {{- toYaml $values.resources | nindent 6 }}
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: { drop: [ALL] }
    volumeMounts:
      - { name: config, mountPath: /etc/frostline/config, readOnly: true }
      - { name: data, mountPath: /var/lib/frostline }
      - { name: tmp, mountPath: /tmp }
      {{- range $nth, $name := $secrets }}
      - { name: secret-{{ $nth }}, mountPath: {{ printf "/etc/frostline/secrets/%s" $name | quote }}, readOnly: true }
      {{- end }}
volumes:
  - name: config
    configMap: { name: {{ include "frostline.name" . }} }
  - name: tmp
    emptyDir: {}
  {{- if eq .role "proxy" }}
  - name: data
    emptyDir: { sizeLimit: {{ add1 $values.cacheGiB }}Gi }
  {{- else if ne .role "listener" }}
  - name: data
    emptyDir: {}
  {{- end }}
  {{- range $nth, $name := $secrets }}
  - name: secret-{{ $nth }}
    {{- /* 0440: `frostline check` fails a master key that every user can read. */}}
    secret: { secretName: {{ quote $name }}, defaultMode: 288 }
  {{- end }}
{{- end }}
