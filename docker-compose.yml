# Kafka, two replicas of Leat, and two sinks, one of which fails half its requests.
# `docker compose up` starts the events flowing; docs/kafka.md has more to try.
name: leat

x-leat: &leat
  image: leat:local
  pull_policy: never

x-replica: &replica
  <<: *leat
  command: [serve, --filename, /etc/leat, --watch]
  depends_on:
    kafka: {condition: service_healthy}
  healthcheck:
    test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8081/readyz"]
    interval: 2s
    retries: 30
  # Deliveries under way get 20 seconds.
  stop_grace_period: 30s

x-replica-environment: &replica-environment
  LEAT_KAFKA_BOOTSTRAP: kafka:19092
  LEAT_RESOLVE: healthy=http://healthy:9000 flaky=http://flaky:9000

x-sink: &sink
  <<: *leat
  healthcheck:
    # Only whether it listens: a request would count as a delivery.
    test: [CMD-SHELL, "bash -c '</dev/tcp/127.0.0.1/9000'"]
    interval: 2s

services:
  kafka:
    image: ${KAFKA_IMAGE:-apache/kafka:4.1.1}
    environment:
      CLUSTER_ID: bGVhdC1sb2NhbC1zdGFjaw
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_LISTENERS: STACK://:19092,HOST://:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: STACK://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: STACK:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: STACK
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      interval: 10s
      timeout: 30s
      retries: 12

  leat-1:
    <<: *replica
    # The others use the image that this one builds.
    build:
      context: .
      args:
        BUILD_IMAGE: ${BUILD_IMAGE:-rust:1.95-bookworm}
        RUNTIME_IMAGE: ${RUNTIME_IMAGE:-debian:bookworm-slim}
    environment:
      <<: *replica-environment
      LEAT_EXTERNAL_URL: http://127.0.0.1:8080
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:8081:8081"]
    volumes: ["./examples/compose:/etc/leat:ro", "leat-1:/var/lib/leat"]

  leat-2:
    <<: *replica
    environment:
      <<: *replica-environment
      LEAT_EXTERNAL_URL: http://127.0.0.1:8090
    ports: ["127.0.0.1:8090:8080", "127.0.0.1:8091:8081"]
    volumes: ["./examples/compose:/etc/leat:ro", "leat-2:/var/lib/leat"]

  healthy:
    <<: *sink
    command: [listen, --host, 0.0.0.0]

  flaky:
    <<: *sink
    command: [listen, --host, 0.0.0.0, --fail-rate, "0.5"]

  # `docker compose --profile metrics up`
  prometheus:
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    profiles: [metrics]
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./examples/prometheus:/etc/prometheus:ro"]
    healthcheck:
      test: [CMD, wget, --quiet, --spider, "http://127.0.0.1:9090/-/ready"]
      interval: 5s

volumes:
  kafka:
  leat-1:
  leat-2:
