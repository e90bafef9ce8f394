# shellcheck shell=bash
# A PeerAuthentication that istiod names and never sends closes no pod to mTLS callers, under either chart.
source deploy/cluster/lib.sh

# strict_on PORT
strict_on() {
    apply <<END
apiVersion: security.istio.io/v1
kind: PeerAuthentication
metadata: {name: ports}
spec: {selector: {matchLabels: {app: server}}, mtls: {mode: PERMISSIVE}, portLevelMtls: {"$1": {mode: STRICT}}}
END
}

finally kubectl -n istio-system delete peerauthentication mesh --ignore-not-found
for proxy in culvert chart; do
    start_with "$proxy"
    kubectl apply -f - >/dev/null <<END
apiVersion: security.istio.io/v1
kind: PeerAuthentication
metadata: {name: mesh, namespace: istio-system}
spec: {mtls: {mode: STRICT}}
END
    becomes "the mesh is STRICT" cut outsider http://server/
    start_load new client http://server/
    start_load held client http://server/
    strict_on 8079
    if [[ $proxy == chart ]]; then
        becomes "the PERMISSIVE port takes plaintext" 200 outsider http://server/
        strict_on 8080
        becomes "the STRICT port does not" cut outsider http://server/
        closed n2 0
    else
        closed n2 1
        answers "without the watch, every port is STRICT" cut outsider http://server/
    fi
    finish_load "mTLS callers are served throughout, under $proxy"
    kubectl -n istio-system delete peerauthentication mesh >/dev/null
done
