# Sends signed webhooks to customers. Each customer is a Trigger and a Secret, which `customer` beside
# this file adds and removes through the API.
#
#   leat listen --port 9000 &       # stands in for a customer
#   leat serve -f examples/customers --external-allow 127.0.0.1
#
#   examples/customers/customer add acme http://127.0.0.1:9000/     # prints the customer's signing key
#   leat send --type invoice.paid -e customer=acme --data '{"invoice": 7}'
#   examples/customers/customer remove acme
#
# Leave out --external-allow for real customers, whose addresses must be public.
apiVersion: eventing.knative.dev/v1
kind: Broker
metadata:
  name: default
  annotations:
    leat.dev/external: "true"
spec:
  # A customer that is down gets retries for about a day.
  delivery: {retry: 32, backoffDelay: PT5S, backoffMax: PT1H, timeout: PT15S}
