# shellcheck shell=bash
# Culvert as the image of Istio's ztunnel chart: identity, L4 policy, and pods that come and go.
source deploy/cluster/lib.sh

start_with culvert
answers "other reaches server on the same node" 200 other http://server/
answers "client reaches server by pod IP" 200 client "http://$(ip_of server):8080/"
becomes "a pod outside the mesh reaches server" 200 outsider http://server/
answers "client reaches a pod outside the mesh" 200 client "http://$(ip_of outsider):8080/"
expect "the call is HBONE, with the client's identity" \
    'src.identity="spiffe://cluster.local/ns/checks/sa/client".*:15008 .*direction="inbound"' log_of n2
expect "the application sees the caller's address" "request from $(ip_of client):" fetch client http://server/debug

deny other server
becomes "DENY refuses other" cut other http://server/
expect "the refusal is logged" 'sa/other".*policy rejection' log_of n2
answers "client is still allowed" 200 client http://server/
require_mtls
answers "client passes STRICT" 200 client http://server/

k delete pod server >/dev/null
start_with culvert
pass "a pod made afresh is served"

k label pod server istio.io/dataplane-mode=none >/dev/null
deny client server
expect "a pod leaves the mesh" '^none$' k get pod server -o 'jsonpath={.metadata.labels.istio\.io/dataplane-mode}{.metadata.annotations.ambient\.istio\.io/redirection}'
becomes "no policy applies to it" 200 client http://server/
k label pod server istio.io/dataplane-mode- >/dev/null
becomes "it joins again, and policy applies" cut client http://server/
