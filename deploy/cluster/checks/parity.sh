# shellcheck shell=bash
# ztunnel's rarer features, with Culvert on n1 and ztunnel on n2 where they have two ends.
source deploy/cluster/lib.sh

[[ -e $STATE/gateway-api.yaml ]] || fail "this check needs \`cargo xtask cluster istio --gateway-api FILE\`"
start_with ztunnel
release ztunnel --set env.COMPLIANCE_POLICY=pqc
settled
culvert_on_n1 --set env.COMPLIANCE_POLICY=pqc
becomes "under pqc, Culvert calls ztunnel" 200 client http://server/
becomes "and ztunnel calls Culvert" 200 server http://client/
finally k delete pods,services,gateways,serviceentries -l check=parity

# helper NAME NODE LABELS ARGUMENTS: a pod of the account `other`, whose server has these further arguments.
helper() {
    apply <<END
apiVersion: v1
kind: Pod
metadata: {name: $1, labels: {check: parity, app: $1, $3}}
spec:
  nodeName: $2
  serviceAccountName: other
  terminationGracePeriodSeconds: 1
  containers: [{name: app, image: "$WORKLOAD_IMAGE", args: [server, $4]}]
END
    k wait --for=condition=Ready "pod/$1" --timeout=120s >/dev/null
}

# abroad POD NODE: makes POD.test a service whose one endpoint is on a network of its own. That network's gateway is
# a pod in the mesh, whose node ends the outer tunnel, and a relay outside it, which takes the bytes to the endpoint.
abroad() {
    helper "relay-$1" "$2" "istio.io/dataplane-mode: none" "-P, '9000 $(ip_of "$1"):15008'"
    helper "gateway-$1" "$2" "" "-http-port=disabled, -P, '8080 $(ip_of "relay-$1"):9000'"
    apply <<END
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  name: to-$1
  labels: {check: parity, topology.istio.io/network: $1}
  annotations: {gateway.istio.io/service-account: other}
spec:
  gatewayClassName: istio-remote
  addresses: [{value: $(ip_of "gateway-$1")}]
  listeners: [{name: mesh, port: 15008, protocol: HBONE, tls: {mode: Passthrough}}]
---
apiVersion: networking.istio.io/v1
kind: ServiceEntry
metadata: {name: $1, labels: {check: parity}}
spec:
  hosts: [$1.test]
  location: MESH_INTERNAL
  resolution: STATIC
  ports: [{name: http, number: 80, targetPort: 8080, protocol: HTTP}]
  subjectAltNames: [spiffe://cluster.local/ns/checks/sa/$1]
  endpoints: [{address: 192.0.2.1, network: $1}]
END
}

abroad server n2
abroad client n1
becomes "Culvert reaches ztunnel on another network" 200 client http://server.test/
becomes "ztunnel reaches Culvert on another network" 200 server http://client.test/
expect "ztunnel sees the caller, and not the gateway" \
    "src.addr=$(ip_of relay-server):.*sa/client\".*hbone_addr=server.test:80" log_of n2
expect "Culvert sees the caller, and not the gateway" \
    "src.addr=$(ip_of relay-client):.*sa/server\".*hbone_addr=client.test:80" log_of n1
for call in "client http://server.test/" "server http://client.test/"; do
    expect "$call echoes 200 calls of 256 KiB" '^Code 200 : 200 ' \
        k exec "${call% *}" -- fortio load -qps 0 -c 8 -n 200 -timeout 30s -payload-size 262144 -httpbufferkb 512 "${call#* }"
done

# sandwich NODE: a waypoint there, of the service guarded-NODE, that echoes its PROXY header.
sandwich() {
    helper "waypoint-$1" "$1" "gateway.networking.k8s.io/gateway-name: waypoint-$1" "-tcp-port=127.0.0.1:15088"
    apply <<END
apiVersion: v1
kind: Service
metadata: {name: waypoint-$1, labels: {check: parity}}
spec: {selector: {app: waypoint-$1}, ports: [{name: mesh, port: 15008}]}
---
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  name: waypoint-$1
  labels: {check: parity}
  annotations: {ambient.istio.io/waypoint-inbound-binding: PROXY/15088}
spec:
  gatewayClassName: istio-waypoint
  addresses: [{type: Hostname, value: waypoint-$1.checks.svc.cluster.local}]
  listeners: [{name: mesh, port: 15008, protocol: HBONE}]
---
apiVersion: v1
kind: Service
metadata: {name: guarded-$1, labels: {check: parity, istio.io/use-waypoint: waypoint-$1}}
spec: {ports: [{name: tcp, port: 80}]}
END
}
header() { { echo && sleep 1; } | k exec -i "$1" -- fortio nc "guarded-$2:80" 2>&1 | tr -cd '[:print:]'; }

sandwich n1
sandwich n2
expect "Culvert tells a sandwiched waypoint of a caller behind ztunnel" 'QUIT.*/sa/server' header server n1
expect "ztunnel tells one of a caller behind Culvert" 'QUIT.*/sa/client' header client n2

# A list that revokes client's certificate, from the cluster's own CA.
publish_list() {
    local part serial
    for part in cert key; do
        kubectl -n istio-system get secret istio-ca-secret -o "jsonpath={.data.ca-$part\\.pem}" | base64 -d >"$scratch/$part.pem"
    done
    serial=$(istioctl ztunnel-config certificates --node n1 -o json |
        jq -r '.[] | select(.identity | endswith("/checks/sa/client")).certChain[0].pem' | base64 -d | openssl x509 -noout -serial)
    printf 'R\t400101000000Z\t200101000000Z\t%s\tunknown\t/\n' "${serial#*=}" >"$scratch/index"
    printf '[ca]\ndefault_ca=own\n[own]\ndatabase=%s\ndefault_md=sha256\n' "$scratch/index" >"$scratch/ca.conf"
    openssl ca -config "$scratch/ca.conf" -cert "$scratch/cert.pem" -keyfile "$scratch/key.pem" -gencrl -crldays 1 \
        -out "$scratch/ca-crl.pem" 2>/dev/null
    finally kubectl -n istio-system delete configmap revoked
    kubectl -n istio-system create configmap revoked --from-file "$scratch/ca-crl.pem" >/dev/null
    # This has the kubelet update the volume at once.
    kubectl -n istio-system annotate pods -l app=ztunnel --overwrite "list=$serial" >/dev/null
}

for platform in gke openshift; do
    release chart --set platform=$platform --set peerCaCrl.enabled=true --set 'podLabels.networking\.istio\.io/tunnel=http'
    settled
    becomes "our chart serves with platform=$platform" 200 client http://server/
done
proxy=$(kubectl -n istio-system get pod "$(proxy_on n2)" -o 'jsonpath={.status.podIP}')
expect "a scrape of the proxy goes through HBONE" \
    'opened_total.*sa/client".*sa/ztunnel".*mutual_tls' fetch client -httpbufferkb 1024 "http://$proxy:15020/metrics"

# istiod owns the ConfigMap that `peerCaCrl` mounts, and fills it only when its CA is a plugged-in one.
release chart --set env.CRL_PATH=/revoked/ca-crl.pem \
    --set-json 'volumes=[{"name": "revoked", "configMap": {"name": "revoked", "optional": true}}]' \
    --set-json 'volumeMounts=[{"name": "revoked", "mountPath": "/revoked"}]'
settled
becomes "a missing list revokes nobody" 200 client http://server/
publish_list
becomes "a revoked caller is refused" cut client http://server/
answers "and another is not" 200 other http://server/
expect "the refusal is counted" '^istio_crl_policy_rejections_total\{reporter="destination"\} [1-9]' metrics_of n2
use chart
