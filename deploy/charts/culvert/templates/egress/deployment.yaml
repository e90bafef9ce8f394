{{- if .Values.egressGateway.enabled }}
{{- $gateway := .Values.egressGateway }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "culvert.metadata" (list $ $gateway.name) | nindent 2 }}
data:
  culvert.yaml: |
    version: 1
    gateway:
      name: {{ $gateway.name | quote }}
      {{- with $gateway.allowedAddresses }}
      allowedAddresses: {{ toJson . }}
      {{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "culvert.metadata" (list $ $gateway.name) | nindent 2 }}
spec:
  replicas: {{ $gateway.replicas }}
  selector:
    matchLabels:
      gateway.networking.k8s.io/gateway-name: {{ $gateway.name | quote }}
  template:
    metadata:
      labels:
        {{- include "culvert.labels" . | nindent 8 }}
        gateway.networking.k8s.io/gateway-name: {{ $gateway.name | quote }}
        service.istio.io/canonical-name: {{ $gateway.name | quote }}
        # The pod takes HBONE itself, and nothing may capture it.
        networking.istio.io/tunnel: http
        istio.io/dataplane-mode: none
        istio.io/use-waypoint: none
        sidecar.istio.io/inject: "false"
      annotations:
        # The file is read at start-up, so a change must replace the pods.
        checksum/config: {{ $gateway.allowedAddresses | toJson | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ $gateway.name | quote }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.terminationGracePeriodSeconds 5 }}
      {{- range $key := list "nodeSelector" "affinity" "tolerations" }}
      {{- with get $gateway $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: istio-proxy
          {{- include "culvert.image" . | nindent 10 }}
          args: [proxy, --config, /etc/culvert/culvert.yaml]
          env:
            {{- $proxy := dict "root" $ "watch" true "resources" $gateway.resources "env" $gateway.env }}
            {{- include "culvert.env" $proxy | trim | nindent 12 }}
            - {name: PROXY_MODE, value: dedicated}
            - {name: PROXY_WORKLOAD_INFO, value: $(POD_NAMESPACE)/$(POD_NAME)/$(SERVICE_ACCOUNT)}
          ports:
            - {name: mesh, containerPort: 15008}
            - {name: metrics, containerPort: 15020}
          readinessProbe:
            httpGet: {path: /healthz/ready, port: 15021}
            periodSeconds: 2
            timeoutSeconds: 2
          # Callers go on choosing this pod until istiod has told them that it is leaving.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          resources: {{- $gateway.resources | default dict | toYaml | nindent 12 }}
          securityContext:
            runAsUser: 1337
            runAsGroup: 1337
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            {{- include "culvert.istiodMounts" . | nindent 12 }}
            - {name: config, mountPath: /etc/culvert, readOnly: true}
      volumes:
        {{- include "culvert.istiodVolumes" . | nindent 8 }}
        - name: config
          configMap:
            name: {{ $gateway.name | quote }}
{{- end }}
