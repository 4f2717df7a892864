{{- if .Values.operations.enabled }}
{{- $name := include "leat.globalName" . }}
{{- $group := include "leat.operationsGroup" . }}
{{- $service := print .Release.Name "-operations" }}
{{- $tls := (lookup "v1" "Secret" .Release.Namespace $service).data }}
{{- if not $tls }}
{{- $host := printf "%s.%s.svc" $service .Release.Namespace }}
{{- $authority := genCA "Leat operations" 36500 }}
{{- $signed := genSignedCert $host nil (list $host) 36500 $authority }}
{{- $tls = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $signed.Cert) "tls.key" (b64enc $signed.Key) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $service }}
type: kubernetes.io/tls
data: {{ toJson $tls }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $service }}
spec:
  selector: {{- include "leat.selector" . | nindent 4 }}
  ports: [{name: https, port: 443, targetPort: operations}]
---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  name: v1.{{ $group }}
spec:
  group: {{ $group }}
  version: v1
  groupPriorityMinimum: 100
  versionPriority: 100
  service: {name: {{ $service }}, namespace: {{ .Release.Namespace | quote }}, port: 443}
  caBundle: {{ index $tls "ca.crt" }}
---
# Leat reads there how to know the API server.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $name }}.authentication, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: extension-apiserver-authentication-reader}
subjects: [{kind: ServiceAccount, name: {{ .Release.Name | quote }}, namespace: {{ .Release.Namespace | quote }}}]
{{- range $role, $resource := dict "inspect" "inspections" "repair" "repairs" }}
---
# An inspection shows the events themselves, so the role view does not get it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}.{{ $role }}
  labels: {rbac.authorization.k8s.io/aggregate-to-edit: "true"}
rules:
  - {apiGroups: [{{ $group }}], resources: [{{ $resource }}/proxy], verbs: [create]}
{{- end }}
{{- end }}
