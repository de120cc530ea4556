# Kafka, MinIO and Frostline on one machine, for a trial. Every port is on loopback only.
name: frostline

services:
  kafka:
    image: apache/kafka:4.4.0
    environment:
      # Without its own id, this cluster would pass for any other that runs the image.
      CLUSTER_ID: ${CLUSTER_ID:?set it once, as deploy/README.md shows}
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      # Below the volume's root, which leaves room for the pins beside it.
      KAFKA_LOG_DIRS: /var/lib/kafka/data/logs
      # Short, so that a trial soon reads from the bucket.
      KAFKA_LOG_RETENTION_MS: 300000
      KAFKA_LOG_RETENTION_CHECK_INTERVAL_MS: 10000
    volumes:
      - kafka:/var/lib/kafka/data
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:9092"]
      interval: 10s
      timeout: 20s
      retries: 12

  minio:
    image: quay.io/minio/minio:RELEASE.2025-01-20T14-49-07Z
    # On a single drive, a directory is a bucket.
    entrypoint: [sh, -c, "mkdir -p /data/archive && exec minio server /data --console-address :9001"]
    environment:
      MINIO_ROOT_USER: &user frostline
      MINIO_ROOT_PASSWORD: &password ${MINIO_PASSWORD:-frostline-trial}
      MINIO_UPDATE: "off"
    ports:
      - 127.0.0.1:9000-9001:9000-9001
    volumes:
      - minio:/data

  frostline:
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    command: [run, --config, /etc/frostline/frostline.toml]
    depends_on:
      kafka: { condition: service_healthy }
      minio: { condition: service_started }
    restart: on-failure
    # Hard links need the broker's user, and one writable mount for the log dir and the pins.
    user: "1000:1000"
    volumes:
      - kafka:/var/lib/kafka/data
      - ./frostline.toml:/etc/frostline/frostline.toml:ro
    environment:
      AWS_ENDPOINT_URL: http://minio:9000
      AWS_ALLOW_HTTP: "true"
      AWS_REGION: us-east-1
      AWS_ACCESS_KEY_ID: *user
      AWS_SECRET_ACCESS_KEY: *password
    ports:
      - 127.0.0.1:19092:19092 # bootstrap
      - 127.0.0.1:19094:19094 # broker 1
      - 127.0.0.1:9644:9644 # status page and metrics
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

volumes:
  kafka:
  minio:
