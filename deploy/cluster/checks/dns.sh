# shellcheck shell=bash
# Names through the proxy's DNS server, from a pod in the mesh.
source deploy/cluster/lib.sh

start_with culvert
resolve() { rest "$1" "rest/dns?name=$2" | jq -r '.IPv4[]? // "none"'; }
vip=$(k get service server -o 'jsonpath={.spec.clusterIP}')
outsider=$(ip_of outsider)

for name in server server.checks server.checks.svc server.checks.svc.cluster.local.; do
    expect "$name is the Service" "^$vip\$" resolve client "$name"
done
expect "a headless Service is its pods" "^$outsider\$" resolve client outside
expect "a pod's own name is forwarded" "^$outsider\$" resolve client outsider.outside.checks.svc.cluster.local.
expect "an unknown name does not resolve" 'lookup absent' fetch client http://absent.checks.svc.cluster.local./

apply <<END
apiVersion: networking.istio.io/v1
kind: ServiceEntry
metadata: {name: by-address}
spec:
  hosts: [by-address.test]
  ports: [{name: http, number: 80, targetPort: 8080, protocol: HTTP}]
  resolution: STATIC
  endpoints: [{address: $outsider}]
---
apiVersion: networking.istio.io/v1
kind: ServiceEntry
metadata: {name: by-name}
spec:
  hosts: [by-name.test]
  ports: [{name: http, number: 80, targetPort: 8080, protocol: HTTP}]
  resolution: DNS
  endpoints: [{address: outsider.outside.checks.svc.cluster.local}]
END
for host in by-address.test by-name.test; do
    expect "the ServiceEntry's host $host has an address" '^240\.240\.' resolve client "$host"
    expect "$host leads to its endpoint" 'debug server up for .* on outsider' fetch client "http://$host/debug"
done
expect "only the proxy knows those hosts" 'lookup by-address' fetch outsider http://by-address.test./
