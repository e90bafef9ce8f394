# Only the client may call the server, and only at /echo. The proxies read this file; Kubernetes does not.
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata: {name: server, namespace: sidecar}
spec:
  selector:
    matchLabels: {app: server}
  action: ALLOW
  rules:
    - from:
        - source:
            principals: [cluster.local/ns/sidecar/sa/client]
      to:
        - operation:
            paths: [/echo]
