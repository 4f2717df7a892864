# Passes each order through two steps, and prints what the last one replies.
#
#   leat listen --port 9001 --reply order.checked
#   leat listen --port 9002 --reply order.priced
#   leat serve -f examples/sequence \
#     --resolve check=http://127.0.0.1:9001 --resolve price=http://127.0.0.1:9002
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
  filter:
    attributes:
      type: order.placed
  subscriber:
    ref: {apiVersion: flows.knative.dev/v1, kind: Sequence, name: checkout}
---
apiVersion: flows.knative.dev/v1
kind: Sequence
metadata:
  name: checkout
spec:
  steps:
    - ref: {apiVersion: v1, kind: Service, name: check}
    - ref: {apiVersion: v1, kind: Service, name: price}
      delivery:
        retry: 3
  reply:
    ref: {apiVersion: leat.dev/v1, kind: LogSink, name: result}
---
apiVersion: leat.dev/v1
kind: LogSink
metadata:
  name: result
