apiVersion: eventing.knative.dev/v1
kind: Broker
metadata: {name: default, annotations: {leat.dev/dedup-window: P365D}}
---
apiVersion: v1
kind: Secret
metadata: {name: headers}
stringData: {x-token: kept}
---
apiVersion: serving.knative.dev/v1
kind: Service
metadata: {name: app}
spec: {template: {spec: {containers: [{command: [leat, listen]}]}}}
---
apiVersion: eventing.knative.dev/v1
kind: Trigger
metadata: {name: waiting, annotations: {leat.dev/data-filter: data.total > 2, leat.dev/headers-secret: headers}}
spec:
  broker: default
  subscriber: {ref: {apiVersion: v1, kind: Service, name: sink}, uri: /waiting}
  filters: [{cesql: type = 'order'}]
---
apiVersion: eventing.knative.dev/v1
kind: Trigger
metadata: {name: parked}
spec:
  broker: default
  subscriber: {ref: {apiVersion: v1, kind: Service, name: sink}, uri: /parked}
  delivery: {retry: 1, backoffDelay: P1D, backoffMax: P1D}
---
apiVersion: eventing.knative.dev/v1
kind: Trigger
metadata: {name: dead}
spec:
  broker: default
  subscriber: {ref: {apiVersion: v1, kind: Service, name: sink}, uri: /dead}
  delivery: {retry: 0}
