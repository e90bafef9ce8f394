apiVersion: v1
kind: Namespace
metadata: {name: sidecar}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: client}
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: client}
spec:
  selector:
    matchLabels: {app: client}
  template:
    metadata:
      labels: {app: client}
    spec:
      serviceAccountName: client
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: app
          image: localhost/loadgen:dev
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          securityContext:
            runAsUser: 1000 # not the proxy's user, whose traffic is not captured
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: server}
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: server}
spec:
  selector:
    matchLabels: {app: server}
  template:
    metadata:
      labels: {app: server}
    spec:
      serviceAccountName: server
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: app
          image: localhost/loadgen:dev
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          securityContext:
            runAsUser: 1000 # not the proxy's user, whose traffic is not captured
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata: {name: server}
spec:
  selector: {app: server}
  ports: [{name: http, port: 80, targetPort: 8080}]
