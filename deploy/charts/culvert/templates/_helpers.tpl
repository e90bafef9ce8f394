{{- define "culvert.labels" -}}
app.kubernetes.io/name: culvert
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "culvert.metadata" -}}
name: {{ .Values.name | quote }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "culvert.labels" . | nindent 2 }}
{{- end }}

{{/* The variables with fixed values. Those of `env` win, and empty ones are left out. */}}
{{- define "culvert.env" -}}
{{- $istio := .Values.istio }}
{{- $service := list "istiod" $istio.revision | compact | join "-" }}
{{- $istiod := printf "%s.%s.svc:15012" $service $istio.namespace }}
{{- $env := dict
  "XDS_ADDRESS" ($istio.xdsAddress | default $istiod)
  "CA_ADDRESS" ($istio.caAddress | default $istiod)
  "ISTIO_META_CLUSTER_ID" $istio.clusterName
  "CLUSTER_DOMAIN" $istio.clusterDomain
  "NETWORK" $istio.network
  "RUST_LOG" .Values.log.level
  "LOG_FORMAT" .Values.log.format
  "TERMINATION_GRACE_PERIOD_SECONDS" .Values.terminationGracePeriodSeconds
}}
{{- if .Values.l7Policy.enabled }}
{{- $_ := set $env "CULVERT_L7_POLICY" true }}
{{- $_ := set $env "CULVERT_ROOT_NAMESPACE" (.Values.l7Policy.rootNamespace | default $istio.namespace) }}
{{- $_ := set $env "CULVERT_ISTIO_REVISION" $istio.revision }}
{{- end }}
{{- range $name, $value := .Values.env }}
{{- $_ := set $env $name $value }}
{{- end }}
{{- range $name, $value := $env }}
{{- /* Helm reads a file's numbers as floats, and would print 4194304 as 4.194304e+06. */}}
{{- $text := kindIs "float64" $value | ternary (toJson $value) (toString $value) }}
{{- if $text }}
- name: {{ $name | quote }}
  value: {{ $text | quote }}
{{- end }}
{{- end }}
{{- end }}
