# Frostline's own login. Strimzi puts its password in the Secret `frostline`.
apiVersion: kafka.strimzi.io/v1
kind: KafkaUser
metadata:
  name: frostline
  labels:
    strimzi.io/cluster: my-cluster
spec:
  authentication:
    type: scram-sha-512
  authorization:
    type: simple
    acls:
      # For the offloader.
      - resource: { type: topic, name: "*", patternType: literal }
        operations: [Describe, DescribeConfigs, Read]
      # For the maintainer, which saves groups and ACLs, and evicts.
      - resource: { type: group, name: "*", patternType: literal }
        operations: [Describe]
      - resource: { type: cluster }
        operations: [Describe]
      - resource: { type: topic, name: orders, patternType: prefix }
        operations: [Delete]
