# The gateway resolves whichever name under the wildcard the SNI gives. Policy keeps one of them closed.
apiVersion: networking.istio.io/v1
kind: ServiceEntry
metadata:
  name: databases
  namespace: shop
  labels: {istio.io/use-waypoint: egress}
spec:
  hosts: ["*.db.example.com"]
  ports: [{number: 27017, name: tls, protocol: TLS}]
  resolution: DYNAMIC_DNS
---
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata:
  name: databases
  namespace: shop
spec:
  targetRefs: [{group: gateway.networking.k8s.io, kind: Gateway, name: egress}]
  rules:
    - from: [{source: {namespaces: [shop]}}]
      when: [{key: connection.sni, notValues: [payroll.db.example.com]}]
