{{/* The name of what has no namespace. */}}
{{- define "leat.globalName" -}}
{{ .Release.Name }}.{{ .Release.Namespace }}
{{- end }}

{{- define "leat.selector" -}}
app.kubernetes.io/name: leat
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "leat.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "leat.pod" -}}
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "leat.scopeFlags" -}}
- --kubernetes={{ .Values.serves }}
{{- range .Values.namespaces }}
- --namespace={{ . }}
{{- end }}
{{- end }}

{{- define "leat.operationsGroup" -}}
{{ if .Values.namespaces }}{{ .Release.Namespace }}.{{ end }}operations.leat.dev
{{- end }}

{{/* The resources that Leat serves, by their group. */}}
{{- define "leat.served" -}}
leat.dev: [logsinks, pullsinks, sledchannels, rabbitmqchannels, natssources, webhooksources]
{{- if eq .Values.serves "brokers" }}
eventing.knative.dev: [brokers, triggers]
{{- else }}
eventing.knative.dev:
  [brokers, triggers, eventtypes, eventpolicies, eventtransforms, requestreplies, kafkasinks, rabbitmqbrokerconfigs]
messaging.knative.dev: [channels, subscriptions, inmemorychannels, kafkachannels, natsjetstreamchannels]
flows.knative.dev: [sequences, parallels]
sinks.knative.dev: [jobsinks]
sources.knative.dev: [pingsources, apiserversources, containersources, sinkbindings, kafkasources, rabbitmqsources]
{{- end }}
{{- end }}

{{/* Rules that give .verbs on what Leat serves, or on that .subresource of it. */}}
{{- define "leat.servedRules" -}}
{{- range $group, $resources := include "leat.served" .root | fromYaml }}
- apiGroups: [{{ $group }}]
  resources: [{{ range $index, $name := $resources }}{{ if $index }}, {{ end }}{{ $name }}{{ $.subresource }}{{ end }}]
  verbs: [{{ $.verbs }}]
{{- end }}
{{- end }}

{{/* Gives the ClusterRole .role to the service account .account, in the namespaces that are served. */}}
{{- define "leat.bindings" -}}
{{- range .root.Values.namespaces | uniq | default (list "") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ if not . }}Cluster{{ end }}RoleBinding
metadata:
  name: {{ $.role }}
  {{- with . }}
  namespace: {{ . | quote }}
  {{- end }}
  annotations: {{ $.annotations | default dict | toJson }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $.role }}}
subjects: [{kind: ServiceAccount, name: {{ $.account | quote }}, namespace: {{ $.root.Release.Namespace | quote }}}]
{{- end }}
{{- end }}
