apiVersion: eventing.knative.dev/v1
kind: Broker
metadata:
  name: shop
---
apiVersion: serving.knative.dev/v1
kind: Service
metadata:
  name: orders
  labels:
    networking.knative.dev/visibility: cluster-local
spec:
  template:
    spec:
      containers:
        - name: web
          {{- include "server" . | nindent 10 }}
          volumeMounts: [{name: scripts, mountPath: /www/cgi-bin}]
      volumes:
        - {name: scripts, configMap: {name: scripts, defaultMode: 0755}}
---
apiVersion: eventing.knative.dev/v1
kind: Trigger
metadata:
  name: orders
spec:
  broker: shop
  subscriber:
    ref: {apiVersion: serving.knative.dev/v1, kind: Service, name: orders}
    uri: /cgi-bin/pack
---
apiVersion: sinks.knative.dev/v1alpha1
kind: JobSink
metadata:
  name: invoices
spec:
  job:
    spec:
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: invoice
              image: {{ .Values.image }}
              command: [sh, -c, 'echo "invoice for $(cat "$K_EVENT_PATH/event")"']
---
apiVersion: eventing.knative.dev/v1
kind: Trigger
metadata:
  name: invoices
spec:
  broker: shop
  subscriber:
    ref: {apiVersion: sinks.knative.dev/v1alpha1, kind: JobSink, name: invoices}
