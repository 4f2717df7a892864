apiVersion: flows.knative.dev/v1
kind: Sequence
metadata: {name: orders}
spec:
  steps:
    - {ref: {apiVersion: serving.knative.dev/v1, kind: Service, name: early}, uri: /charge}
    - {ref: {apiVersion: serving.knative.dev/v1, kind: Service, name: late}, uri: /pack}
---
apiVersion: flows.knative.dev/v1
kind: Parallel
metadata: {name: regions}
spec:
  branches:
    - subscriber: {ref: {apiVersion: serving.knative.dev/v1, kind: Service, name: late}, uri: /eu}
    - subscriber: {ref: {apiVersion: serving.knative.dev/v1, kind: Service, name: early}, uri: /us}
