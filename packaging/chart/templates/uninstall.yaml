# Once Leat is gone, nothing would take its finalizers off. This Job does, with an account of its own, since Leat's has
# gone by then. A replica that is still stopping thus cannot put them back.
{{- $account := print .Release.Name "-uninstall" }}
{{- $role := print (include "leat.globalName" .) ".uninstall" }}
{{- $hook := dict "helm.sh/hook" "post-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $account }}
  annotations: {{ toJson $hook }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
  annotations: {{ toJson $hook }}
rules: {{- include "leat.servedRules" (dict "root" . "verbs" "get, list, update" "subresource" "") | indent 2 }}
{{- include "leat.bindings" (dict "root" . "role" $role "account" $account "annotations" $hook) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $account }}
  annotations: {{ merge (dict "helm.sh/hook-weight" "1") $hook | toJson }}
spec:
  template:
    spec:
      restartPolicy: OnFailure
      serviceAccountName: {{ $account }}
      {{- include "leat.pod" . | nindent 6 }}
      containers:
        - name: remove-finalizers
          {{- include "leat.image" . | nindent 10 }}
          args:
            - remove-finalizers
            {{- include "leat.scopeFlags" . | nindent 12 }}
