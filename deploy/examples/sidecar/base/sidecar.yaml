apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  template:
    metadata:
      labels:
        # Keeps a node proxy and Istio's own sidecar away from the pod.
        istio.io/dataplane-mode: none
        sidecar.istio.io/inject: "false"
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "15020"
    spec:
      initContainers:
        - name: capture
          image: localhost/culvert-capture:dev
          args: [install, --proxy-uid, "1337"]
          resources:
            requests: {cpu: 10m, memory: 16Mi}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [NET_ADMIN, NET_RAW]}
        - name: culvert
          image: localhost/culvert:dev
          restartPolicy: Always # starts before the application, and stops after it
          ports:
            - {name: metrics, containerPort: 15020}
          startupProbe:
            httpGet: {path: /healthz/ready, port: 15021}
            periodSeconds: 1
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /healthz/ready, port: 15021}
            periodSeconds: 5
          resources:
            requests: {cpu: 50m, memory: 32Mi}
            limits: {memory: 512Mi}
          securityContext:
            runAsUser: 1337
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
