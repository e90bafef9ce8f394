apiVersion: security.istio.io/v1
kind: PeerAuthentication
metadata:
  name: default
  namespace: default
spec:
  mtls:
    mode: STRICT
---
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata:
  name: allow-client
  namespace: default
spec:
  selector:
    matchLabels:
      app: server
  rules:
    - from:
        - source:
            principals: [cluster.local/ns/default/sa/client]
---
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata:
  name: deny-admin
  namespace: default
spec:
  action: DENY
  rules:
    - to:
        - operation:
            ports: ["80"]
            paths: [/admin, /admin/*]
