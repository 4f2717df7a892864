# Takes GitHub's signed webhooks, drops their repeats, and passes the large pull requests on to a
# third-party API that is slow, often down, and wants a token.
#
#   leat listen --port 9000 &       # stands in for the API
#   leat serve -f examples/webhook
#
#   body='{"number": 7, "pull_request": {"additions": 250}}'
#   signature=$(printf %s "$body" | openssl dgst -sha256 -hmac change-me -r | cut -d' ' -f1)
#   curl -i http://127.0.0.1:8080/webhooksources/default/github -H 'content-type: application/json' \
#     -H 'x-github-event: pull_request' -H 'x-github-delivery: 1' \
#     -H "x-hub-signature-256: sha256=$signature" -d "$body"
#   leat trace 1
apiVersion: v1
kind: Secret
metadata:
  name: github
stringData:
  current: change-me
---
apiVersion: leat.dev/v1
kind: WebhookSource
metadata:
  name: github
spec:
  signature: {scheme: github, secret: github}
  type: {header: X-GitHub-Event, prefix: com.github.}
  partitionKey: {pointer: /number}
  sink:
    ref: {apiVersion: eventing.knative.dev/v1, kind: Broker, name: default}
---
apiVersion: eventing.knative.dev/v1
kind: Broker
metadata:
  name: default
  annotations:
    leat.dev/dedup-window: PT1H
---
apiVersion: v1
kind: Secret
metadata:
  name: tracker
stringData:
  Authorization: Bearer change-me-too
---
apiVersion: eventing.knative.dev/v1
kind: Trigger
metadata:
  name: tracker
  annotations:
    leat.dev/data-filter: data.pull_request.additions > 100
    leat.dev/order: key
    leat.dev/rate-limit: 5/s
    leat.dev/hold-when-down: "true"
    leat.dev/headers-secret: tracker
spec:
  broker: default
  filters:
    - exact: {type: com.github.pull_request}
  subscriber:
    uri: http://127.0.0.1:9000/reviews
  delivery: {retry: 3, timeout: PT20S}
