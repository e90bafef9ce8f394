{{- if (.Values.waypoint).enabled }}
{{- $name := include "culvert.waypointName" . }}
{{- $controller := printf "%s-controller" $name }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "culvert.metadata" (list $ $controller) | nindent 2 }}
spec:
  selector:
    matchLabels:
      app: {{ $controller }}
  template:
    metadata:
      labels:
        {{- include "culvert.labels" . | nindent 8 }}
        app: {{ $controller }}
        istio.io/dataplane-mode: none
        sidecar.istio.io/inject: "false"
    spec:
      serviceAccountName: {{ $controller }}
      enableServiceLinks: false
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      containers:
        - name: controller
          {{- include "culvert.image" . | nindent 10 }}
          args:
            - controller
            - --role={{ $name }}
            {{- range list .Values.istio.namespace .Values.istio.rootNamespace | compact | uniq }}
            - {{ printf "--namespace=%s" . | quote }}
            {{- end }}
          env:
            - {name: RUST_LOG, value: {{ .Values.log.level | quote }}}
            - {name: LOG_FORMAT, value: {{ .Values.log.format | quote }}}
          resources:
            requests: {cpu: 10m, memory: 16Mi}
          securityContext:
            runAsUser: 1337
            runAsGroup: 1337
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
{{- end }}
