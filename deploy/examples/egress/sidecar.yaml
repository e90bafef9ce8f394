# The sidecar of every case. It lets out only what a ServiceEntry declares.
version: 1
certDir: certs/web
egress:
  registryOnly: true
  nameservers: [192.0.2.254]
  gateways:
    - name: egress-tcp
      address: 192.0.2.2
      plaintext: true
    - name: egress
      address: 192.0.2.2
      identity: spiffe://cluster.local/ns/shop/sa/egress
