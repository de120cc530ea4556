# Values for a Strimzi cluster named my-cluster, in the same namespace. Its listener on port 9093 has
# `tls: true` and `authentication: { type: scram-sha-512 }`. Apply strimzi-users.yaml first.
image:
  repository: registry.example.com/frostline
store: s3://my-bucket/kafka
env:
  AWS_REGION: eu-west-1
envFromSecrets: [frostline-store]  # AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY
secrets: [my-cluster-cluster-ca-cert]

cluster:
  bootstrap: [my-cluster-kafka-bootstrap:9093]
  tls:
    ca_file: /etc/frostline/secrets/my-cluster-cluster-ca-cert/ca.crt
  sasl:
    mechanism: SCRAM-SHA-512
    username: frostline
    password_file: /etc/frostline/secrets/frostline/password

# Set these topics' own retention.ms to -1, so that the brokers delete only what is archived.
config:
  topics:
    - match: orders*
      local_retention: 6h

offloader:
  replicas: 3
  secrets: [frostline]
maintain:
  secrets: [frostline]

# Clients log in to the brokers as themselves. frostline-tls is a certificate for the two Services'
# names, such as cert-manager makes.
proxy:
  enabled: true
  brokerIds: [0, 1, 2]
  secrets: [frostline-tls]
  config:
    serve:
      tls: &tls
        cert_file: /etc/frostline/secrets/frostline-tls/tls.crt
        key_file: /etc/frostline/secrets/frostline-tls/tls.key
      upstream_tls:
        ca_file: /etc/frostline/secrets/my-cluster-cluster-ca-cert/ca.crt

listener:
  enabled: true
  secrets: [frostline-tls, frostline-analytics]
  config:
    serve:
      tls: *tls
      max_connections: 1024
      users:
        - name: analytics
          password_file: /etc/frostline/secrets/frostline-analytics/password
          read: [orders*]

podMonitor:
  enabled: true
prometheusRule:
  enabled: true
