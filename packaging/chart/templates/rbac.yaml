{{- $name := include "leat.globalName" . }}
{{- $subject := printf "[{kind: ServiceAccount, name: %q, namespace: %q}]" .Release.Name .Release.Namespace }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
rules:
  # Leat updates a resource for its finalizer, and deletes one that has drained.
  {{- include "leat.servedRules" (dict "root" . "verbs" "get, list, watch, update, delete" "subresource" "") | indent 2 }}
  {{- include "leat.servedRules" (dict "root" . "verbs" "patch" "subresource" "/status") | indent 2 }}
  {{- include "leat.servedRules" (dict "root" . "verbs" "update" "subresource" "/finalizers") | indent 2 }}
  # It watches only the metadata of these, and reads those that a resource names.
  - {apiGroups: [""], resources: [secrets, configmaps, services], verbs: [get, list, watch]}
  - {apiGroups: [serving.knative.dev], resources: [services, routes], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [get, create, update]}
  {{- if .Values.tokens.enabled }}
  - {apiGroups: [""], resources: [serviceaccounts, serviceaccounts/token], verbs: [create]}
  {{- end }}
  {{- if eq .Values.serves "brokers" }}
  - {apiGroups: [eventing.knative.dev], resources: [eventpolicies, rabbitmqbrokerconfigs], verbs: [get, list, watch]}
  {{- else }}
  # The parts of Channels and flows, with their host names, and automatic EventTypes.
  - {apiGroups: [leat.dev], resources: [sledchannels, rabbitmqchannels], verbs: [create]}
  - apiGroups: [messaging.knative.dev]
    resources: [subscriptions, inmemorychannels, kafkachannels, natsjetstreamchannels]
    verbs: [create]
  - {apiGroups: [eventing.knative.dev], resources: [eventtypes], verbs: [create]}
  - {apiGroups: [""], resources: [services], verbs: [create, update]}
  # JobSink.
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch, create, delete]}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  # ContainerSource, and the subjects of a SinkBinding.
  - {apiGroups: [apps], resources: [deployments], verbs: [create]}
  - {apiGroups: [apps], resources: [deployments, statefulsets, daemonsets], verbs: [get, list, watch, update]}
  - {apiGroups: [batch], resources: [cronjobs], verbs: [get, list, watch, update]}
  - {apiGroups: [serving.knative.dev], resources: [services], verbs: [update]}
  # An ApiServerSource's namespaceSelector.
  - {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
  {{- end }}
{{- include "leat.bindings" (dict "root" . "role" $name "account" .Release.Name) }}
---
# Whoever defines a kind that has an address, or a source, gives the right to read it to the roles with these labels.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}.resolver
aggregationRule:
  clusterRoleSelectors:
    - matchLabels: {duck.knative.dev/addressable: "true"}
      # If the role below counted, its deletion in an uninstall would have Kubernetes make this one again.
      matchExpressions: [{key: app.kubernetes.io/name, operator: NotIn, values: [leat]}]
    - matchLabels: {duck.knative.dev/source: "true"}
{{- include "leat.bindings" (dict "root" . "role" (print $name ".resolver") "account" .Release.Name) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}.view
  labels:
    app.kubernetes.io/name: leat
    duck.knative.dev/addressable: "true"
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules: {{- include "leat.servedRules" (dict "root" . "verbs" "get, list, watch" "subresource" "") | indent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}.edit
  labels: {rbac.authorization.k8s.io/aggregate-to-edit: "true"}
rules: {{- include "leat.servedRules" (dict "root" . "verbs" "create, update, patch, delete" "subresource" "") | indent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ .Release.Name }}-leases
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ .Release.Name }}-leases
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }}-leases}
subjects: {{ $subject }}
{{- if and .Values.namespaces (lookup "v1" "Namespace" "" "knative-eventing") }}
---
# Knative's ConfigMaps give the defaults, and say whether an endpoint without a policy is open.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $name }}.defaults, namespace: knative-eventing}
rules:
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $name }}.defaults, namespace: knative-eventing}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}.defaults}
subjects: {{ $subject }}
{{- end }}
