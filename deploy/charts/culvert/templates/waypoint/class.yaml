{{- if (.Values.waypoint).enabled }}
{{- /* istiod applies this patch to the Deployment that it makes for each Gateway of the class. */}}
{{- $istio := .Values.istio }}
{{- range (lookup "v1" "ConfigMap" $istio.namespace "").items }}
{{- $labels := .metadata.labels | default dict }}
{{- if and (eq (get $labels "gateway.istio.io/defaults-for-class") "istio-waypoint") (not (hasPrefix "culvert-waypoint" .metadata.name)) }}
{{- fail (printf "istiod takes only one patch for its waypoints, and the ConfigMap %s is one; remove it, or istiod's value gatewayClasses.istio-waypoint" .metadata.name) }}
{{- end }}
{{- end }}
{{- /* Every revision of istiod applies it, and gives its own address and cluster. */}}
{{- $env := dict "XDS_ADDRESS" $istio.xdsAddress "CA_ADDRESS" $istio.caAddress "CULVERT_ISTIO_REVISION" "" "ISTIO_META_CLUSTER_ID" "" }}
{{- $_ := set $env "TERMINATION_GRACE_PERIOD_SECONDS" "" }}
{{- $_ := set $env "CULVERT_HTTP_ACCESS_LOG" .Values.httpAccessLog }}
{{- range $name, $value := .Values.waypoint.env }}
{{- $_ := set $env $name $value }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "culvert.waypointName" . }}
  namespace: {{ .Values.istio.namespace | quote }}
  labels:
    {{- include "culvert.labels" . | nindent 4 }}
    gateway.istio.io/defaults-for-class: istio-waypoint
data:
  deployment: |
    spec:
      template:
        spec:
          enableServiceLinks: false
          containers:
            - name: istio-proxy
              {{- include "culvert.image" . | nindent 14 }}
              env: {{- include "culvert.env" (dict "root" $ "watch" true "env" $env) | trim | nindent 16 }}
          {{- if (.Values.peerCaCrl).enabled }}
              volumeMounts:
                - {name: crl, mountPath: /var/run/secrets/crl, readOnly: true}
          volumes:
            - name: crl
              configMap: {name: istio-ca-crl, optional: true}
          {{- end }}
{{- end }}
