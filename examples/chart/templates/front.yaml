apiVersion: serving.knative.dev/v1
kind: Service
metadata:
  name: front
spec:
  template:
    spec:
      serviceAccountName: front
      containers:
        - name: web
          {{- include "server" . | nindent 10 }}
          volumeMounts:
            - {name: scripts, mountPath: /www/cgi-bin}
            - {name: audit, mountPath: /audit}
        - name: audit
          image: {{ .Values.image }}
          command: [sh, -c, "trap exit TERM; touch /audit/log; tail -n +1 -f /audit/log & wait"]
          volumeMounts:
            - {name: audit, mountPath: /audit}
      volumes:
        - {name: scripts, configMap: {name: scripts, defaultMode: 0755}}
        - {name: audit, emptyDir: {}}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: front
---
apiVersion: serving.knative.dev/v1beta1
kind: DomainMapping
metadata:
  name: {{ .Values.domain }}
spec:
  ref: {apiVersion: serving.knative.dev/v1, kind: Service, name: front}
