# The pods of the checks. Each runs a Fortio server. All but outsider are in the mesh.
apiVersion: v1
kind: Namespace
metadata: {name: checks, labels: {istio.io/dataplane-mode: ambient}}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: client}
---
apiVersion: v1
kind: Pod
metadata: {name: client, labels: {app: client}}
spec:
  nodeName: n1
  serviceAccountName: client
  terminationGracePeriodSeconds: 2
  containers:
    - name: app
      image: localhost/loadgen:dev
      args: [server]
      readinessProbe: {httpGet: {path: /, port: 8080}, periodSeconds: 2, timeoutSeconds: 5}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: server}
---
apiVersion: v1
kind: Pod
metadata: {name: server, labels: {app: server}}
spec:
  nodeName: n2
  serviceAccountName: server
  terminationGracePeriodSeconds: 2
  containers:
    - name: app
      image: localhost/loadgen:dev
      args: [server]
      readinessProbe: {httpGet: {path: /, port: 8080}, periodSeconds: 2, timeoutSeconds: 5}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: other}
---
apiVersion: v1
kind: Pod
metadata: {name: other, labels: {app: other}}
spec:
  nodeName: n2
  serviceAccountName: other
  terminationGracePeriodSeconds: 2
  containers:
    - name: app
      image: localhost/loadgen:dev
      args: [server]
      readinessProbe: {httpGet: {path: /, port: 8080}, periodSeconds: 2, timeoutSeconds: 5}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: outsider}
---
apiVersion: v1
kind: Pod
metadata: {name: outsider, labels: {app: outsider, istio.io/dataplane-mode: none}}
spec:
  nodeName: n1
  serviceAccountName: outsider
  hostname: outsider
  subdomain: outside
  terminationGracePeriodSeconds: 2
  containers:
    - name: app
      image: localhost/loadgen:dev
      args: [server]
      readinessProbe: {httpGet: {path: /, port: 8080}, periodSeconds: 2, timeoutSeconds: 5}
---
apiVersion: v1
kind: Service
metadata: {name: client}
spec: {selector: {app: client}, ports: [{name: http, port: 80, targetPort: 8080}]}
---
apiVersion: v1
kind: Service
metadata: {name: server}
spec: {selector: {app: server}, ports: [{name: http, port: 80, targetPort: 8080}]}
---
apiVersion: v1
kind: Service
metadata: {name: outside}
spec: {selector: {app: outsider}, clusterIP: None, ports: [{name: http, port: 8080}]}
