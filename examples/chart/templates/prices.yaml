apiVersion: apps/v1
kind: Deployment
metadata:
  name: prices
spec:
  selector:
    matchLabels: {app: prices}
  template:
    metadata:
      labels: {app: prices}
    spec:
      containers:
        - name: web
          {{- include "server" . | nindent 10 }}
          env: [{name: PRICE, value: {{ .Values.price | quote }}}]
          volumeMounts: [{name: scripts, mountPath: /www/cgi-bin}]
      volumes:
        - {name: scripts, configMap: {name: scripts, defaultMode: 0755}}
---
apiVersion: v1
kind: Service
metadata:
  name: prices
spec:
  selector: {app: prices}
  ports: [{port: 80}]
