{{- if .Values.l7Policy.enabled }}
{{- $name := printf "culvert-%s-%s" .Release.Namespace .Values.name }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "culvert.labels" . | nindent 4 }}
rules:
  # The proxy asks only for its own node's pods, but a role cannot say so.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [security.istio.io]
    resources: [authorizationpolicies, requestauthentications]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "culvert.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ .Values.name | quote }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
