# What docker-compose.yml gives each replica: a Broker, a source, and two Triggers.
# The flags there choose the channel, and say where its server and the two Services are.
apiVersion: eventing.knative.dev/v1
kind: Broker
metadata:
  name: default
---
apiVersion: sources.knative.dev/v1
kind: PingSource
metadata:
  name: heartbeat
spec:
  schedule: "*/2 * * * * *"
  contentType: application/json
  data: '{"message": "Leat is running"}'
  sink:
    ref: {apiVersion: eventing.knative.dev/v1, kind: Broker, name: default}
---
apiVersion: eventing.knative.dev/v1
kind: Trigger
metadata:
  name: healthy
spec:
  broker: default
  subscriber:
    ref: {apiVersion: v1, kind: Service, name: healthy}
---
apiVersion: eventing.knative.dev/v1
kind: Trigger
metadata:
  name: flaky
  annotations:
    kafka.eventing.knative.dev/delivery.order: ordered
spec:
  broker: default
  subscriber:
    ref: {apiVersion: v1, kind: Service, name: flaky}
  delivery:
    retry: 20
    backoffPolicy: linear
    backoffDelay: PT0.1S
