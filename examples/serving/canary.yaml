# Apply this over app.yaml. Requests and events are split alike, and the tag reaches only the canary:
#
#   curl -i http://canary-greeter.default.localhost:8080
apiVersion: serving.knative.dev/v1
kind: Service
metadata:
  name: greeter
spec:
  template:
    metadata:
      name: greeter-v2
      annotations:
        autoscaling.knative.dev/window: 6s
    spec:
      containers:
        - command: [leat, listen, --reply, greeting.v2]
  traffic:
    - {revisionName: greeter-v1, percent: 90}
    - {latestRevision: true, percent: 10, tag: canary}
