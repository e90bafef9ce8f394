{{- if .Values.nodeProxy.enabled }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "culvert.metadata" (list $ .Values.name) | nindent 2 }}
spec:
  # The CNI agent and istioctl know a node proxy by this label. A selector cannot be changed, so having the one of
  # Istio's chart also lets a release roll from that chart to this one and back.
  selector:
    matchLabels:
      app: ztunnel
  updateStrategy:
    type: {{ .Values.updateStrategy.type }}
    {{- if eq .Values.updateStrategy.type "RollingUpdate" }}
    rollingUpdate: {{- toYaml .Values.updateStrategy.rollingUpdate | nindent 6 }}
    {{- end }}
  template:
    metadata:
      {{- $mesh := dict "app" "ztunnel" "istio.io/dataplane-mode" "none" "sidecar.istio.io/inject" "false" }}
      labels: {{- merge $mesh (include "culvert.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ .Values.name | quote }}
      automountServiceAccountToken: {{ .Values.l7Policy.enabled }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds }}
      {{- range $key := list "priorityClassName" "nodeSelector" "affinity" "tolerations" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        # The name in Istio's chart, which its dashboards and bug reports look for.
        - name: istio-proxy
          {{- include "culvert.image" . | nindent 10 }}
          args: [proxy, ztunnel]
          env:
            {{- $env := deepCopy .Values.env }}
            {{- if .Values.registryOnly }}
            {{- $_ := set $env "CULVERT_REGISTRY_ONLY" true }}
            {{- end }}
            {{- if .Values.httpMetrics }}
            {{- $_ := set $env "CULVERT_HTTP_METRICS" true }}
            {{- end }}
            {{- if .Values.httpAccessLog }}
            {{- $_ := set $env "CULVERT_HTTP_ACCESS_LOG" true }}
            {{- end }}
            {{- $proxy := dict "root" $ "watch" .Values.l7Policy.enabled "resources" .Values.resources "env" $env }}
            {{- include "culvert.env" $proxy | trim | nindent 12 }}
          ports:
            - {name: ztunnel-stats, containerPort: 15020, protocol: TCP}
          # There is no liveness probe: a restart cuts every connection on the node, and what makes the proxy
          # unready, such as an absent CNI agent, is not mended by one.
          readinessProbe:
            httpGet: {path: /healthz/ready, port: 15021}
            periodSeconds: 2
            timeoutSeconds: 2
          resources: {{- .Values.resources | default dict | toYaml | nindent 12 }}
          securityContext:
            # Root owns the CNI agent's socket, and only one user can share a pod's ports during a rollout.
            runAsUser: 0
            runAsGroup: 1337
            runAsNonRoot: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add:
                - SYS_ADMIN # to make sockets in pods' network namespaces
                - NET_ADMIN # to mark them, and to dial from the caller's address
            seccompProfile: {type: RuntimeDefault}
            {{- with .Values.seLinuxOptions | default (eq (toString .Values.platform) "openshift" | ternary (dict "type" "spc_t") dict) }}
            seLinuxOptions: {{- toYaml . | nindent 14 }}
            {{- end }}
          volumeMounts:
            {{- include "culvert.istiodMounts" . | nindent 12 }}
            # It is writable for the socket through which one proxy hands its connections to the next.
            - {name: cni-socket, mountPath: /var/run/ztunnel}
            {{- with .Values.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- include "culvert.istiodVolumes" . | nindent 8 }}
        - name: cni-socket
          hostPath: {path: /var/run/ztunnel, type: DirectoryOrCreate}
        {{- with .Values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
