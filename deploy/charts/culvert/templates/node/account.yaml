{{- if .Values.nodeProxy.enabled }}
{{ include "culvert.account" (dict "root" $ "name" .Values.name "watch" .Values.l7Policy.enabled) }}
{{- end }}
