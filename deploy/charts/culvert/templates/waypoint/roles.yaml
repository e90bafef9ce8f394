{{- if (.Values.waypoint).enabled }}
{{- $name := include "culvert.waypointName" . }}
{{- $controller := printf "%s-controller" $name }}
# What a waypoint may do in each namespace that the controller binds this in.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "culvert.labels" . | nindent 4 }}
rules:
  {{- range $group, $resources := dict
    "security.istio.io" (list "authorizationpolicies" "requestauthentications")
    "gateway.networking.k8s.io" (list "httproutes" "grpcroutes" "tcproutes" "tlsroutes" "backendtlspolicies")
    "networking.istio.io" (list "destinationrules" "serviceentries" "virtualservices" "envoyfilters")
    "extensions.istio.io" (list "wasmplugins" "trafficextensions")
    "telemetry.istio.io" (list "telemetries")
  }}
  - apiGroups: [{{ $group }}]
    resources: {{ toJson $resources }}
    verbs: [list, watch]
  {{- end }}
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: {{ include "culvert.meshConfigMaps" . }}
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
{{ include "culvert.account" (dict "root" $ "name" $controller "watch" false) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $controller }}
  labels: {{- include "culvert.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [namespaces, services]
    verbs: [list, watch]
  - apiGroups: [networking.istio.io]
    resources: [serviceentries]
    verbs: [list, watch]
  - apiGroups: [gateway.networking.k8s.io]
    resources: [gateways]
    verbs: [list, watch]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [rolebindings]
    resourceNames: [{{ $name }}]
    verbs: [list, watch, create, patch, delete]
  # It can grant this role, and no other.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [{{ $name }}]
    verbs: [bind]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $controller }}
  labels: {{- include "culvert.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $controller }}
subjects:
  - kind: ServiceAccount
    name: {{ $controller }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
