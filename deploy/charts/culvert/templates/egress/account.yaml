{{- if .Values.egressGateway.enabled }}
{{- /* istiod sends no policy with `targetRefs` to this kind of proxy, so it reads them itself. */}}
{{ include "culvert.account" (dict "root" $ "name" .Values.egressGateway.name "watch" true) }}
{{- end }}
