# A shop of three services in containers. It installs on Leat as it does on Knative:
#
#   leat serve &
#   export KUBECONFIG=leat-data/kubeconfig
#   helm install shop examples/chart --wait
#   curl http://shop.localhost:8080/cgi-bin/order
#   leat logs front; leat logs orders; leat logs jobsink/invoices
apiVersion: v2
name: shop
description: A front end with a sidecar and a domain, a back end, a Broker and a JobSink
version: 0.1.0
