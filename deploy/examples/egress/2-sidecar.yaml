# The sidecar reads the SNI, resolves the host and dials it.
apiVersion: networking.istio.io/v1
kind: ServiceEntry
metadata:
  name: mongo
  namespace: shop
spec:
  hosts: [orders.db.example.com]
  ports: [{number: 27017, name: tls, protocol: TLS}]
  resolution: DNS
