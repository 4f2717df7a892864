# A shop's pipeline, with no program but its two sinks. It takes a signed webhook, reshapes it into an
# order, fills a warehouse in batches, and has a reminder sent a day later.
#
#   leat listen --port 9000 &       # stands in for the warehouse and the mailer
#   leat serve -f examples/shop
#
#   body='{"id": 8209829119461545081, "email": "jo@example.com", "line_items": [{"price": "9.50", "quantity": 2}]}'
#   signature=$(printf %s "$body" | openssl dgst -sha256 -hmac change-me -binary | base64)
#   curl -i http://127.0.0.1:8080/webhooksources/default/shop -H 'content-type: application/json' \
#     -H 'x-shopify-topic: orders/create' -H "x-shopify-hmac-sha256: $signature" -d "$body"
#   leat trace order-8209829119461545081  # a moment later
apiVersion: v1
kind: Secret
metadata:
  name: shop
stringData:
  current: change-me
---
apiVersion: leat.dev/v1
kind: WebhookSource
metadata:
  name: shop
spec:
  signature: {scheme: shopify, secret: shop}
  sink:
    ref: {apiVersion: eventing.knative.dev/v1alpha1, kind: EventTransform, name: order}
---
apiVersion: eventing.knative.dev/v1alpha1
kind: EventTransform
metadata:
  name: order
spec:
  jsonata:
    # For any other topic the result is undefined, which drops the event.
    expression: |
      type = "orders/create" ? {
        "specversion": "1.0",
        "id": "order-" & data.id,
        "source": "/shop",
        "type": "shop.order.placed",
        "data": {
          "order": data.id,
          "email": $lowercase(data.email),
          "total": $sum(data.line_items.($number(price) * quantity))
        }
      }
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
apiVersion: eventing.knative.dev/v1
kind: Trigger
metadata:
  name: warehouse
  annotations:
    leat.dev/batch-size: "100"
    leat.dev/batch-wait: PT2S
spec:
  broker: default
  subscriber:
    uri: http://127.0.0.1:9000/warehouse
---
apiVersion: eventing.knative.dev/v1
kind: Trigger
metadata:
  name: reminder
  annotations:
    leat.dev/delay: P1D
spec:
  broker: default
  subscriber:
    uri: http://127.0.0.1:9000/reminder
