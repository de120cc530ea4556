# Three plain brokers without TLS or users, for sidecar.yaml to patch.
apiVersion: v1
kind: Service
metadata:
  name: kafka
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: kafka
  ports:
    - { name: kafka, port: 9092 }
    - { name: controller, port: 9093 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: kafka
spec:
  serviceName: kafka
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: kafka
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kafka
    spec:
      # The image would take the variables that describe a service named kafka for settings.
      enableServiceLinks: false
      securityContext:
        runAsUser: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: kafka
          image: apache/kafka:4.4.0
          env:
            # Without its own id, this cluster would pass for any other that runs the image.
            - name: CLUSTER_ID
              valueFrom:
                configMapKeyRef: { name: kafka-cluster, key: id }
            - name: KAFKA_NODE_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
            - { name: KAFKA_PROCESS_ROLES, value: "broker,controller" }
            - { name: KAFKA_LISTENERS, value: "PLAINTEXT://:9092,CONTROLLER://:9093" }
            - name: KAFKA_ADVERTISED_LISTENERS
              value: PLAINTEXT://kafka-$(KAFKA_NODE_ID).kafka:9092
            - { name: KAFKA_CONTROLLER_LISTENER_NAMES, value: CONTROLLER }
            - name: KAFKA_CONTROLLER_QUORUM_VOTERS
              value: 0@kafka-0.kafka:9093,1@kafka-1.kafka:9093,2@kafka-2.kafka:9093
            - { name: KAFKA_DEFAULT_REPLICATION_FACTOR, value: "3" }
            # Below the volume's root, which leaves room for the pins beside it.
            - { name: KAFKA_LOG_DIRS, value: /var/lib/kafka/data/logs }
          readinessProbe:
            tcpSocket: { port: 9092 }
          volumeMounts:
            - { name: data, mountPath: /var/lib/kafka/data }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 100Gi }
