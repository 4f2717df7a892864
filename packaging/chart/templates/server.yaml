{{- $isShared := has .Values.channel (list "kafka" "nats" "rabbitmq") }}
{{- if not (has .Values.serves (list "brokers" "eventing")) }}
{{- fail "serves must be brokers or eventing" }}
{{- end }}
{{- if not (or $isShared (has .Values.channel (list "sled" "memory"))) }}
{{- fail "channel must be sled, memory, kafka, nats or rabbitmq" }}
{{- end }}
{{- if and (gt (int .Values.replicas) 1) (not $isShared) }}
{{- fail (printf "several replicas cannot share events on %s; set channel to kafka, nats or rabbitmq" .Values.channel) }}
{{- end }}
{{- if and $isShared (eq (dig "spec" "strategy" "type" "" (lookup "apps/v1" "Deployment" .Release.Namespace .Release.Name)) "Recreate") }}
{{- fail "the Brokers here keep their events on Leat's volume; drain and delete them, uninstall, and install with the new channel" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "leat.selector" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    {{- if $isShared }}
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
    {{- else }}
    type: Recreate
    {{- end }}
  selector:
    matchLabels: {{- include "leat.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "leat.selector" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      serviceAccountName: {{ .Release.Name }}
      {{- include "leat.pod" . | nindent 6 }}
      # After the delay, deliveries under way get 20 seconds.
      terminationGracePeriodSeconds: {{ add .Values.shutdownDelay 30 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "leat.selector" . | nindent 14 }}
      containers:
        - name: leat
          {{- include "leat.image" . | nindent 10 }}
          args:
            - serve
            {{- include "leat.scopeFlags" . | nindent 12 }}
            - --default-channel={{ .Values.channel }}
            - --external-url=http://{{ .Release.Name }}.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
            - --shutdown-delay={{ .Values.shutdownDelay }}s
            - --log-format=json
            {{- with .Values.kafkaBootstrap }}
            - --kafka-bootstrap={{ . }}
            {{- end }}
            {{- if not $isShared }}
            - --total-disk-quota={{ .Values.persistence.quota }}
            {{- end }}
            {{- range .Values.grants }}
            - {{ printf "--grant=%s" . | quote }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: LEAT_DATA_DIR, value: /var/lib/leat/data}
            - {name: LEAT_LISTEN, value: "0.0.0.0:8080"}
            - {name: LEAT_ADMIN_LISTEN, value: "0.0.0.0:8081"}
            {{- if .Values.operations.enabled }}
            - {name: LEAT_API_LISTEN, value: "0.0.0.0:8443"}
            - {name: LEAT_API_TLS_CERT, value: /etc/leat/tls.crt}
            - {name: LEAT_API_TLS_KEY, value: /etc/leat/tls.key}
            {{- end }}
          {{- with .Values.envSecret }}
          envFrom: [{secretRef: {name: {{ quote . }}}}]
          {{- end }}
          ports:
            - {name: events, containerPort: 8080}
            - {name: admin, containerPort: 8081}
            - {name: operations, containerPort: 8443}
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/leat}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.operations.enabled }}
            - {name: tls, mountPath: /etc/leat, readOnly: true}
            {{- end }}
      volumes:
        - name: data
          {{- if $isShared }}
          emptyDir: {}
          {{- else }}
          persistentVolumeClaim: {claimName: {{ .Release.Name }}}
          {{- end }}
        - {name: tmp, emptyDir: {}}
        {{- if .Values.operations.enabled }}
        - {name: tls, secret: {secretName: {{ .Release.Name }}-operations}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "leat.selector" . | nindent 4 }}
spec:
  selector: {{- include "leat.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 80, targetPort: events}
    - {name: admin, port: 8081, targetPort: admin}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "leat.selector" . | nindent 6 }}
{{- if not $isShared }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ .Release.Name }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.persistence.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.persistence.size }}}
{{- end }}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson .Values.serviceMonitor.labels }}
spec:
  selector:
    matchLabels: {{- include "leat.selector" . | nindent 6 }}
  # Leat's own namespace label says whose events a series counts.
  endpoints: [{port: admin, path: /metrics, honorLabels: true}]
{{- end }}
