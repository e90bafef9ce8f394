{{- if .Values.egressGateway.enabled }}
{{- $gateway := .Values.egressGateway }}
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  {{- include "culvert.metadata" (list $ $gateway.name) | nindent 2 }}
    istio.io/waypoint-for: service
    {{- with .Values.istio.revision }}
    istio.io/rev: {{ quote . }}
    {{- end }}
spec:
  gatewayClassName: istio-waypoint
  # With an address of its own, istiod deploys no Envoy for it.
  addresses:
    - type: Hostname
      value: {{ $gateway.name }}.{{ .Release.Namespace }}.svc.{{ .Values.istio.clusterDomain }}
  listeners:
    - name: mesh
      port: 15008
      protocol: HBONE
      allowedRoutes:
        namespaces: {{- toYaml $gateway.namespaces | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "culvert.metadata" (list $ $gateway.name) | nindent 2 }}
    istio.io/use-waypoint: none
spec:
  selector:
    gateway.networking.k8s.io/gateway-name: {{ $gateway.name | quote }}
  ports:
    - {name: mesh, port: 15008, appProtocol: hbone}
{{- end }}
