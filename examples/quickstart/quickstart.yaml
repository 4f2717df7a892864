# A Broker, a Trigger that prints every event, and a source that sends one every 15 seconds.
apiVersion: eventing.knative.dev/v1
kind: Broker
metadata:
  name: default
---
apiVersion: eventing.knative.dev/v1
kind: Trigger
metadata:
  name: show-everything
spec:
  broker: default
  # To narrow it:
  # filter:
  #   attributes:
  #     type: com.example.hello
  subscriber:
    ref:
      apiVersion: leat.dev/v1
      kind: LogSink
      name: terminal
---
apiVersion: leat.dev/v1
kind: LogSink
metadata:
  name: terminal
---
apiVersion: sources.knative.dev/v1
kind: PingSource
metadata:
  name: heartbeat
spec:
  schedule: "*/15 * * * * *"
  contentType: application/json
  data: '{"message": "Leat is running"}'
  sink:
    ref:
      apiVersion: eventing.knative.dev/v1
      kind: Broker
      name: default
