# The sidecar hands the connection to the gateway in plain TCP.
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
