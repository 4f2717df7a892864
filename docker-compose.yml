# Kafka, two replicas of Leat, and two sinks, one of which fails half its requests.
# `docker compose up` starts the events flowing; docs/kafka.md has more to try. The profiles nats and
# rabbitmq each add that server, with a Leat on it.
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
  LEAT_DEFAULT_CHANNEL: kafka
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
    # leat-2 and the sinks use the image that this one builds.
    build: &build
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

  # `docker compose --profile nats up leat-nats`
  nats:
    image: ${NATS_IMAGE:-nats:2-alpine}
    profiles: [nats]
    command: [--jetstream, --store_dir, /data, --http_port, "8222"]
    ports: ["127.0.0.1:4222:4222"]
    volumes: ["nats:/data"]
    healthcheck:
      test: [CMD, wget, --quiet, --spider, "http://127.0.0.1:8222/healthz"]
      interval: 2s

  leat-nats:
    <<: *replica
    profiles: [nats]
    build: *build
    depends_on:
      nats: {condition: service_healthy}
      healthy: {condition: service_started}
      flaky: {condition: service_started}
    environment:
      <<: *replica-environment
      LEAT_DEFAULT_CHANNEL: nats
      LEAT_NATS_URL: nats://nats:4222
      LEAT_EXTERNAL_URL: http://127.0.0.1:8100
    ports: ["127.0.0.1:8100:8080", "127.0.0.1:8101:8081"]
    volumes: ["./examples/compose:/etc/leat:ro", "leat-nats:/var/lib/leat"]

  # `docker compose --profile rabbitmq up leat-rabbitmq`
  rabbitmq:
    image: ${RABBITMQ_IMAGE:-rabbitmq:4.2}
    profiles: [rabbitmq]
    # The node keeps its data under its host's name.
    hostname: rabbitmq
    command: [sh, -c, "rabbitmq-plugins enable --offline rabbitmq_stream && exec docker-entrypoint.sh rabbitmq-server"]
    environment:
      RABBITMQ_DEFAULT_USER: leat
      RABBITMQ_DEFAULT_PASS: leat
    ports: ["127.0.0.1:5672:5672"]
    volumes: ["rabbitmq:/var/lib/rabbitmq"]
    healthcheck:
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/5552"]
      interval: 5s
      retries: 24

  leat-rabbitmq:
    <<: *replica
    profiles: [rabbitmq]
    build: *build
    depends_on:
      rabbitmq: {condition: service_healthy}
      healthy: {condition: service_started}
      flaky: {condition: service_started}
    environment:
      <<: *replica-environment
      LEAT_DEFAULT_CHANNEL: rabbitmq
      LEAT_RABBITMQ_URL: amqp://leat:leat@rabbitmq
      LEAT_EXTERNAL_URL: http://127.0.0.1:8110
    ports: ["127.0.0.1:8110:8080", "127.0.0.1:8111:8081"]
    volumes: ["./examples/compose:/etc/leat:ro", "leat-rabbitmq:/var/lib/leat"]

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
  nats:
  leat-nats:
  rabbitmq:
  leat-rabbitmq:
