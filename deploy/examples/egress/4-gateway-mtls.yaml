# The sidecar tunnels to the gateway, which lets only the account `web` out.
apiVersion: networking.istio.io/v1
kind: ServiceEntry
metadata:
  name: mongo
  namespace: shop
  labels: {istio.io/use-waypoint: egress}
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
    - from: [{source: {principals: [cluster.local/ns/shop/sa/web]}}]
