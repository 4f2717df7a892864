# A whole application: a source, a Broker, and a Service that sleeps between the source's events.
# The Service replies to each event, and the replies are printed.
#
#   leat serve -f examples/serving/app.yaml
#   leat get revisions --watch                    # to zero and back
#   leat apply -f examples/serving/canary.yaml    # a second version gets a tenth
#   leat traffic greeter @latest=100              # or: leat rollback greeter
apiVersion: serving.knative.dev/v1
kind: Service
metadata:
  name: greeter
spec:
  template:
    metadata:
      name: greeter-v1
      annotations:
        autoscaling.knative.dev/window: 6s
    spec:
      containers:
        # With no image, this runs as a local process. Any program that listens on $PORT will do.
        - command: [leat, listen, --reply, greeting.v1]
---
apiVersion: eventing.knative.dev/v1
kind: Broker
metadata:
  name: default
---
apiVersion: sources.knative.dev/v1
kind: PingSource
metadata:
  name: visitor
spec:
  schedule: "*/15 * * * * *"
  contentType: application/json
  data: '{"name": "world"}'
  sink:
    ref: {apiVersion: eventing.knative.dev/v1, kind: Broker, name: default}
---
apiVersion: eventing.knative.dev/v1
kind: Trigger
metadata:
  name: greet
spec:
  broker: default
  filters:
    - not: {prefix: {type: greeting.}}
  subscriber:
    ref: {apiVersion: serving.knative.dev/v1, kind: Service, name: greeter}
---
apiVersion: eventing.knative.dev/v1
kind: Trigger
metadata:
  name: show-greetings
spec:
  broker: default
  filters:
    - prefix: {type: greeting.}
  subscriber:
    ref: {apiVersion: leat.dev/v1, kind: LogSink, name: terminal}
---
apiVersion: leat.dev/v1
kind: LogSink
metadata:
  name: terminal
