# shellcheck shell=bash
# Our chart's egress gateway as the waypoint of ServiceEntries, under Culvert and under ztunnel; and `registryOnly`.
source deploy/cluster/lib.sh

[[ -e $STATE/gateway-api.yaml ]] || fail "this check needs \`cargo xtask cluster istio --gateway-api FILE\`"
start_with culvert
kubectl delete namespace egress --ignore-not-found >/dev/null
helm upgrade --install egress deploy/charts/culvert --namespace egress --create-namespace --set image=localhost/culvert:dev \
    --set nodeProxy.enabled=false --set egressGateway.enabled=true --set egressGateway.namespaces.from=All >/dev/null
gateway_log() { kubectl -n egress logs -l gateway.networking.k8s.io/gateway-name=egress --tail=-1; }
gateway_ready() { kubectl -n egress rollout status deployment/egress --timeout=120s >/dev/null; }

# The external host has n2's own address, since the gateway refuses those of pods and Services.
openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=outside.test \
    -keyout "$scratch/tls.key" -out "$scratch/tls.crt" 2>/dev/null
kubectl -n egress create secret tls external --cert "$scratch/tls.crt" --key "$scratch/tls.key" >/dev/null
others="-grpc-port=disabled, -tcp-port=disabled, -udp-port=disabled, -redirect-port=disabled"
kubectl -n egress apply -f - >/dev/null <<END
apiVersion: v1
kind: Pod
metadata: {name: external}
spec:
  nodeName: n2
  hostNetwork: true
  terminationGracePeriodSeconds: 2
  containers:
    - {name: http, image: "$WORKLOAD_IMAGE", args: [server, -http-port=18080, $others]}
    - name: https
      image: $WORKLOAD_IMAGE
      args: [server, -http-port=18443, -cert=/tls/tls.crt, -key=/tls/tls.key, $others]
      volumeMounts: [{name: tls, mountPath: /tls}]
  volumes: [{name: tls, secret: {secretName: external}}]
END

# entry NAME HOST PORT PROTOCOL RESOLUTION [MORE]
entry() {
    apply <<END
apiVersion: networking.istio.io/v1
kind: ServiceEntry
metadata:
  name: $1
  labels: {istio.io/use-waypoint: egress, istio.io/use-waypoint-namespace: egress}
spec: {hosts: ["$2"], ports: [{name: main, number: $3, protocol: $4}], resolution: $5, ${6-}}
END
}
entry static static.test 18080 TCP STATIC "endpoints: [{address: 10.250.0.12}]"
entry named api.outside.test 18080 TCP DNS
entry wildcard "*.db.outside.test" 18443 TLS DYNAMIC_DNS
static=http://static.test:18080/debug named=http://api.outside.test:18080/debug

# bar NAMESPACE KIND GROUP NAME RULE: a DENY policy on that resource.
bar() {
    kubectl -n "$1" apply -f - >/dev/null <<END
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata: {name: $4}
spec: {targetRefs: [{kind: $2, group: $3, name: $4}], action: DENY, rules: [$5]}
END
}
from() { echo "{from: [{source: {principals: [cluster.local/ns/checks/sa/$1]}}]}"; }

gateway_ready
for proxy in culvert ztunnel; do
    echo "-- under $proxy"
    use "$proxy"
    gateways=$(kubectl -n egress get pods -l gateway.networking.k8s.io/gateway-name -o 'jsonpath={.items[*].status.podIP}')
    for url in "$static" "$named" https://one.db.outside.test:18443/debug; do
        expect "$url is called by the gateway" "request from (${gateways// /|}):" fetch client -k "$url"
    done
    expect "the gateway knows the caller and the name" 'sa/client".*one\.db\.outside\.test' gateway_log
    vip=$(rest client 'rest/dns?name=one.db.outside.test' | jq -r '.IPv4[0]')
    answers "a name outside the wildcard is refused" cut client -k -resolve "$vip" https://api.outside.test:18443/

    bar egress Gateway gateway.networking.k8s.io egress "$(from other)"
    bar checks ServiceEntry networking.istio.io named "$(from server)"
    bar checks ServiceEntry networking.istio.io wildcard "{when: [{key: connection.sni, values: [two.db.outside.test]}]}"
    becomes "a policy on the wildcard refuses one name" cut client -k https://two.db.outside.test:18443/
    answers "and allows another" 200 client -k https://one.db.outside.test:18443/
    becomes "a policy on the Gateway refuses other" cut other "$static"
    becomes "a policy on an entry refuses server" cut server "$named"
    answers "and leaves the other entry alone" 200 server "$static"
    answers "client is still allowed" 200 client "$named"

    start_load new client "$static"
    kubectl -n egress rollout restart deployment/egress >/dev/null
    gateway_ready
    sleep 8
    finish_load "the gateway restarted"

    k delete authorizationpolicies --all >/dev/null
    kubectl -n egress delete authorizationpolicies --all >/dev/null
    becomes "other is allowed again" 200 other "$static"
done

# The same server, at an address of n2 that no entry names.
undeclared=http://10.244.2.1:18080/
answers "an undeclared address is open" 200 client "$undeclared"
release chart --set registryOnly=true
settled
answers "registryOnly closes it" cut client "$undeclared"
answers "and leaves the gateway open" 200 client "$named"
answers "and Services" 200 client http://server/
helm uninstall egress --namespace egress >/dev/null
kubectl delete namespace egress --wait=false >/dev/null
