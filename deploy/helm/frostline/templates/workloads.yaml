{{- range $role := include "frostline.roles" . | splitList "," }}
{{- $this := dict "root" $ "role" $role }}
{{- $values := get $.Values $role }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "frostline.metadata" $this | nindent 2 }}
  annotations:
    {{- toYaml $values.serviceAccount.annotations | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "frostline.metadata" $this | nindent 2 }}
data:
  frostline.toml: |
    {{- include "frostline.config" $this | nindent 4 }}
---
apiVersion: apps/v1
kind: {{ eq $role "listener" | ternary "StatefulSet" "Deployment" }}
metadata:
  {{- include "frostline.metadata" $this | nindent 2 }}
spec:
  {{- if eq $role "listener" }}
  replicas: 1
  serviceName: {{ include "frostline.name" $this }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $values.storage.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: { storage: {{ quote $values.storage.size }} }
  {{- else }}
  replicas: {{ int $values.replicas }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "frostline.selector" $this | nindent 6 }}
  template:
    {{- include "frostline.pod" $this | nindent 4 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "frostline.metadata" $this | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "frostline.selector" $this | nindent 6 }}
{{- end }}
