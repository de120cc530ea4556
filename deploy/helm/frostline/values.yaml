# See deploy/README.md. `cluster` and each `config` take the keys of config.example.toml, as YAML.

image:
  repository: ""    # required: build deploy/Dockerfile, and push it
  tag: ""           # by default, the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []   # names of Secrets

store: ""           # required, such as s3://bucket/prefix

# The [cluster] table: the brokers, and Frostline's own login. Only the offloader and the maintainer
# get it. A proxy's `upstream` defaults to its `bootstrap`.
cluster:
  bootstrap: []

# These four are for every role. Each role has the same four, which add to them.
config: {}
secrets: []         # Secrets to mount, each at /etc/frostline/secrets/NAME
env: {}             # such as AWS_REGION
envFromSecrets: []  # Secrets whose keys become variables

bindAddress: 0.0.0.0  # "[::]" for IPv6
clusterDomain: cluster.local

# Each role below also has `serviceAccount.annotations`, to bind it to a cloud role, and `pod`, whose
# `spec` takes further fields of a pod, such as nodeSelector, tolerations or priorityClassName.

# `frostline offload --cluster`. Turn it off if the brokers have sidecars.
offloader:
  enabled: true
  replicas: 2
  config: {}
  secrets: []
  env: {}
  envFromSecrets: []
  resources:
    requests: { cpu: 250m, memory: 384Mi }
    limits: { memory: 1Gi }
  serviceAccount: { annotations: {} }
  pod: { annotations: {}, labels: {}, spec: {} }

# `frostline maintain`: retention, compaction and merging, and eviction under `local_retention`.
maintain:
  enabled: true
  replicas: 1
  config: {}
  secrets: []
  env: {}
  envFromSecrets: []
  resources:
    requests: { cpu: 100m, memory: 512Mi }
    limits: { memory: 2Gi }
  serviceAccount: { annotations: {} }
  pod: { annotations: {}, labels: {}, spec: {} }

# `frostline serve --upstream`: live and archived records at one address.
proxy:
  enabled: false
  replicas: 2
  port: 19092
  brokerIds: []     # required: the Service has port + 1 + ID for each. Not with `config.serve.broker_host`.
  advertise: ""     # the host that clients are told; by default, the Service's name in the cluster
  service: { type: ClusterIP, annotations: {} }
  cacheGiB: 2
  config: {}
  secrets: []
  env: {}
  envFromSecrets: []
  resources:
    requests: { cpu: 500m, memory: 1Gi }
    limits: { memory: 2Gi }
  serviceAccount: { annotations: {} }
  pod: { annotations: {}, labels: {}, spec: {} }

# `frostline serve` without a cluster. It is one pod, which keeps consumer groups' offsets on its volume.
listener:
  enabled: false
  port: 9092
  advertise: ""
  service: { type: ClusterIP, annotations: {} }
  cacheGiB: 2
  storage: { size: 5Gi, storageClassName: "" }
  config: {}
  secrets: []
  env: {}
  envFromSecrets: []
  resources:
    requests: { cpu: 500m, memory: 1Gi }
    limits: { memory: 2Gi }
  serviceAccount: { annotations: {} }
  pod: { annotations: {}, labels: {}, spec: {} }

# Only these peers reach the pods, and an empty list admits nobody. Each entry is a NetworkPolicyPeer.
networkPolicy:
  enabled: true
  clients:          # the proxy's and the listener's ports
    - podSelector: {}
  monitoring:       # the admin address, which has no authentication
    - namespaceSelector:
        matchLabels: { kubernetes.io/metadata.name: monitoring }
  egress: []        # if not empty, the only egress rules; allow DNS, the brokers and the store

# For the Prometheus Operator. `labels` are those by which your Prometheus selects these objects.
podMonitor: { enabled: false, labels: {}, interval: 30s }
prometheusRule: { enabled: false, labels: {} }
