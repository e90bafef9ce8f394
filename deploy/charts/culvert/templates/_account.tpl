{{/* A service account, with the rights to watch policies if asked. Takes (dict "root" $ "name" NAME "watch" BOOL). */}}
{{- define "culvert.account" -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "culvert.metadata" (list .root .name) | nindent 2 }}
{{- with .root.Values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- if .watch }}
{{- $role := printf "culvert-%s-%s" .root.Release.Namespace .name }}
{{- $istio := .root.Values.istio }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
  labels: {{- include "culvert.labels" .root | nindent 4 }}
rules:
  # The proxy asks only for its own node's pods, but a role cannot say so.
  - apiGroups: [""]
    resources: [pods, services]
    verbs: [list, watch]
  - apiGroups: [security.istio.io]
    resources: [authorizationpolicies, peerauthentications, requestauthentications]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $role }}
  namespace: {{ $istio.namespace | quote }}
  labels: {{- include "culvert.labels" .root | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: {{ include "culvert.meshConfigMaps" .root }}
    verbs: [list, watch]
{{- range $kind := list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $role }}
  {{- if eq $kind "Role" }}
  namespace: {{ $istio.namespace | quote }}
  {{- end }}
  labels: {{- include "culvert.labels" $.root | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $role }}
subjects:
  - kind: ServiceAccount
    name: {{ $.name | quote }}
    namespace: {{ $.root.Release.Namespace | quote }}
{{- end }}
{{- end }}
{{- end }}
