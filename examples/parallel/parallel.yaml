# Hands each order to two branches: one prints it, and one prints what its filter replies.
#
#   leat listen --port 9001 --reply order.flagged
#   leat serve -f examples/parallel --resolve screen=http://127.0.0.1:9001
#   leat send --type order.placed --data '{"item": "tea"}'
apiVersion: eventing.knative.dev/v1
kind: Broker
metadata:
  name: default
---
apiVersion: eventing.knative.dev/v1
kind: Trigger
metadata:
  name: orders
spec:
  broker: default
  subscriber:
    ref: {apiVersion: flows.knative.dev/v1, kind: Parallel, name: fan-out}
---
apiVersion: flows.knative.dev/v1
kind: Parallel
metadata:
  name: fan-out
spec:
  branches:
    - subscriber:
        ref: {apiVersion: leat.dev/v1, kind: LogSink, name: archive}
    - filter:
        ref: {apiVersion: v1, kind: Service, name: screen}
      subscriber:
        ref: {apiVersion: leat.dev/v1, kind: LogSink, name: review}
---
apiVersion: leat.dev/v1
kind: LogSink
metadata:
  name: archive
---
apiVersion: leat.dev/v1
kind: LogSink
metadata:
  name: review
