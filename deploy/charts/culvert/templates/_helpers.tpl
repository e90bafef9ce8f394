{{- define "culvert.labels" -}}
app.kubernetes.io/name: culvert
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes (list $ NAME). */}}
{{- define "culvert.metadata" -}}
name: {{ last . | quote }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "culvert.labels" (first .) | nindent 2 }}
{{- end }}

{{/* Names the waypoints' patch and their role. */}}
{{- define "culvert.waypointName" -}}
{{ list "culvert-waypoint" .Values.istio.revision | compact | join "-" }}
{{- end }}

{{/* The ConfigMaps that hold istiod's MeshConfig, as a list. */}}
{{- define "culvert.meshConfigMaps" -}}
{{- $revision := .Values.istio.revision | default "default" }}
{{- $own := eq $revision "default" | ternary "istio" (printf "istio-%s" $revision) }}
{{- list $own .Values.istio.sharedMeshConfig | compact | toJson }}
{{- end }}

{{- define "culvert.image" -}}
image: {{ required "set `image` to a Culvert image; `cargo xtask images` builds one" .Values.image | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
{{- end }}

{{/* A proxy's variables. Takes (dict "root" $ "watch" BOOL "resources" MAP "env" MAP). Those of `env` win. */}}
{{- define "culvert.env" -}}
{{- $values := .root.Values }}
{{- $istio := $values.istio }}
{{- $service := list "istiod" $istio.revision | compact | join "-" }}
{{- $istiod := printf "%s.%s.svc:15012" $service $istio.namespace }}
{{- $env := dict
  "XDS_ADDRESS" ($istio.xdsAddress | default $istiod)
  "CA_ADDRESS" ($istio.caAddress | default $istiod)
  "ISTIO_META_CLUSTER_ID" $istio.clusterName
  "CLUSTER_DOMAIN" $istio.clusterDomain
  "CULVERT_ROOT_NAMESPACE" ($istio.rootNamespace | default $istio.namespace)
  "NETWORK" $istio.network
  "RUST_LOG" $values.log.level
  "LOG_FORMAT" $values.log.format
  "TERMINATION_GRACE_PERIOD_SECONDS" $values.terminationGracePeriodSeconds
}}
{{- if .watch }}
{{- $_ := set $env "CULVERT_L7_POLICY" true }}
{{- $_ := set $env "CULVERT_ISTIO_REVISION" $istio.revision }}
{{- $_ := set $env "CULVERT_ISTIO_NAMESPACE" $istio.namespace }}
{{- $_ := set $env "SHARED_MESH_CONFIG" $istio.sharedMeshConfig }}
{{- end }}
{{- if ($values.peerCaCrl).enabled }}
{{- $_ := set $env "CRL_PATH" "/var/run/secrets/crl/ca-crl.pem" }}
{{- end }}
{{- range $name, $value := .env }}
{{- $_ := set $env $name $value }}
{{- end }}
{{- range $name, $value := $env }}
{{- /* Helm reads a file's numbers as floats, and would print 4194304 as 4.194304e+06. */}}
{{- $text := kindIs "float64" $value | ternary (toJson $value) (toString $value) }}
{{- /* Under --reuse-values, a value that the release predates is nil. */}}
{{- if and $text (not (kindIs "invalid" $value)) }}
- name: {{ $name | quote }}
  value: {{ $text | quote }}
{{- end }}
{{- end }}
{{- range $name, $field := dict
  "POD_NAME" "metadata.name"
  "POD_NAMESPACE" "metadata.namespace"
  "POD_UID" "metadata.uid"
  "NODE_NAME" "spec.nodeName"
  "INSTANCE_IP" "status.podIP"
  "SERVICE_ACCOUNT" "spec.serviceAccountName"
}}
- name: {{ $name }}
  valueFrom: {fieldRef: {fieldPath: {{ $field }}}}
{{- end }}
{{- if ((.resources).limits).cpu }}
- name: ZTUNNEL_RESOURCE_CPU_LIMIT
  valueFrom: {resourceFieldRef: {resource: limits.cpu, divisor: "1"}}
{{- end }}
{{- if ((.resources).requests).cpu }}
- name: ZTUNNEL_RESOURCE_CPU_REQUEST
  valueFrom: {resourceFieldRef: {resource: requests.cpu, divisor: "1"}}
{{- end }}
{{- end }}

{{- define "culvert.istiodMounts" -}}
- {name: istiod-root, mountPath: /var/run/secrets/istio, readOnly: true}
- {name: istiod-token, mountPath: /var/run/secrets/tokens, readOnly: true}
{{- if (.Values.peerCaCrl).enabled }}
- {name: crl, mountPath: /var/run/secrets/crl, readOnly: true}
{{- end }}
{{- end }}

{{- define "culvert.istiodVolumes" -}}
- name: istiod-root
  configMap:
    name: {{ .Values.istio.rootConfigMap | quote }}
- name: istiod-token
  projected:
    sources:
      - serviceAccountToken: {path: istio-token, audience: istio-ca, expirationSeconds: 43200}
{{- if (.Values.peerCaCrl).enabled }}
- name: crl
  configMap: {name: istio-ca-crl, optional: true}
{{- end }}
{{- end }}
