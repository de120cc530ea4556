apiVersion: v2
name: frostline
description: Archives a Kafka cluster to object storage, and serves the archive to Kafka clients
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.27.0-0"
keywords: [kafka, tiered-storage, archive]
