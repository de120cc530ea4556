# Values for Amazon MSK with IAM access control, on EKS with IAM roles for service accounts.
# docs/managed.md lists the actions that each role needs.
image:
  repository: registry.example.com/frostline
store: s3://my-bucket/kafka
env:
  AWS_REGION: eu-west-1

cluster:
  bootstrap:
    - b-1.example.abc123.c2.kafka.eu-west-1.amazonaws.com:9098
    - b-2.example.abc123.c2.kafka.eu-west-1.amazonaws.com:9098
  tls: {}
  sasl:
    mechanism: AWS_MSK_IAM

# Set these topics' own retention.ms to -1, so that the brokers delete only what is archived.
config:
  topics:
    - match: orders*
      local_retention: 6h

offloader:
  replicas: 3
  serviceAccount:
    annotations:
      eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/frostline-offloader
  config:
    offload:
      fetch_rate: 50MiB  # for each pod
maintain:
  serviceAccount:
    annotations:
      eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/frostline-maintain

# For a service with API keys, such as Confluent Cloud, put the key's secret in a Secret, name that
# under `offloader.secrets` and `maintain.secrets`, and log in with:
#  sasl:
#    mechanism: PLAIN
#    username: THE-API-KEY
#    password_file: /etc/frostline/secrets/kafka-api-key/password
