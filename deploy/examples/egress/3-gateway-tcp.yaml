# The sidecar hands the connection to the gateway in plain TCP. That proves no identity, so a policy lists its address.
apiVersion: networking.istio.io/v1
kind: ServiceEntry
metadata:
  name: mongo
  namespace: shop
  labels: {istio.io/use-waypoint: egress-tcp}
spec:
  hosts: [orders.db.example.com]
  ports: [{number: 27017, name: tls, protocol: TLS}]
  resolution: DNS
---
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata:
  name: mongo
  namespace: shop
spec:
  targetRefs: [{group: networking.istio.io, kind: ServiceEntry, name: mongo}]
  rules:
    - from: [{source: {ipBlocks: [192.0.2.1]}}]
