# shellcheck shell=bash
# One namespace's ServiceEntry for a range of addresses takes its own port, and leaves all other traffic alone.
source deploy/cluster/lib.sh

start_with culvert
kubectl delete namespace tenant --ignore-not-found >/dev/null
kubectl create namespace tenant >/dev/null
# A range left behind would redirect the traffic of later checks.
trap 'kubectl delete namespace tenant --timeout=120s >/dev/null; rm -rf "$scratch"' EXIT

# On n2's own network, so that the mesh lists none of its addresses.
others="-grpc-port=disabled, -tcp-port=disabled, -udp-port=disabled, -redirect-port=disabled"
expect "the namespace tenant has its account" '^serviceaccount/default$' kubectl -n tenant get serviceaccount default -o name
kubectl -n tenant apply -f - >/dev/null <<END
apiVersion: v1
kind: Pod
metadata: {name: external}
spec:
  nodeName: n2
  hostNetwork: true
  terminationGracePeriodSeconds: 2
  containers:
    - {name: declared, image: "$WORKLOAD_IMAGE", args: [server, -http-port=8080, $others]}
    - {name: other, image: "$WORKLOAD_IMAGE", args: [server, -http-port=18099, $others]}
END
kubectl -n tenant wait --for=condition=Ready pod/external --timeout=180s >/dev/null
declared=http://10.250.0.12:8080 other=http://10.250.0.12:18099
becomes "an unlisted address is open" 200 client "$other/"
becomes "on both ports" 200 client "$declared/"
server=$(ip_of server) outsider=$(ip_of outsider)
require_mtls

# entry NAMESPACE NAME RANGE MORE: returns once the proxy of client has it.
entry() {
    kubectl -n "$1" apply -f - >/dev/null <<END
apiVersion: networking.istio.io/v1
kind: ServiceEntry
metadata: {name: $2}
spec: {hosts: [$2.test], addresses: [$3], ports: [{name: tcp, number: 8080, protocol: TCP}], $4}
END
    expect "$1/$2 has arrived" "$2\\.test" istioctl ztunnel-config services "$(proxy_on n1).istio-system" --output json
}

# Under STRICT, the pod's answer shows that the connection took mutual TLS.
rest_is_untouched() {
    answers "another port is untouched" 200 client "$other/"
    answers "a Service is untouched" 200 client http://server/
    expect "a pod's own address is untouched" 'debug server up for .* on server' fetch client "http://$server:8080/debug"
}
leads_to() { expect "$1" "debug server up for .* on $2" fetch client "$declared/debug"; }

entry tenant everything 0.0.0.0/0 "resolution: NONE"
answers "its own port passes through" 200 client "$declared/"
rest_is_untouched

entry tenant narrow 10.250.0.12/31 "resolution: STATIC, endpoints: [{address: $outsider}]"
leads_to "the narrowest range leads to its endpoint" outsider
rest_is_untouched

entry checks own 10.250.0.0/16 "resolution: STATIC, endpoints: [{address: $(ip_of other)}]"
leads_to "the caller's own namespace beats a narrower range" other
rest_is_untouched
k delete serviceentry own >/dev/null
leads_to "and gives way when it is deleted" outsider
