apiVersion: v1
kind: ConfigMap
metadata:
  name: scripts
data:
  order: |
    #!/bin/sh
    id=order-$(cat /proc/sys/kernel/random/uuid)
    price=$(wget -qO- http://prices/cgi-bin/price) || exit
    wget -qO- --header 'ce-specversion: 1.0' --header "ce-id: $id" --header 'ce-source: /front' \
      --header 'ce-type: shop.order' --post-data "price=$price" \
      http://broker-ingress.knative-eventing.svc.cluster.local/{{ .Release.Namespace }}/shop || exit
    echo "$id" >>/audit/log
    printf 'content-type: text/plain\n\n%s costs %s\n' "$id" "$price"
  price: |
    #!/bin/sh
    printf 'content-type: text/plain\n\n%s' "$PRICE"
  pack: |
    #!/bin/sh
    echo "packing $HTTP_CE_ID" >&2
    printf 'content-type: text/plain\n\n'
