# shellcheck shell=bash
# A node that has lost the API server still applies revocations, and serves new pods.
source deploy/cluster/lib.sh

# allow CALLER...
allow() {
    local principals=("${@/#/cluster.local/ns/checks/sa/}")
    policy callers ALLOW "[{from: [{source: {principals: [$(IFS=, && echo "${principals[*]}")]}}]}]"
}

# The checks run in the control plane's network namespace, so these rules stay there.
firewall() {
    iptables "$1" INPUT -s "$proxy_ip" -p tcp --dport 6443 -j "$target"
    iptables "$1" OUTPUT -d "$proxy_ip" -p tcp --sport 6443 -j DROP
}

start_with chart
proxy_ip=$(kubectl -n istio-system get pod "$(proxy_on n2)" -o 'jsonpath={.status.podIP}')
for target in REJECT DROP; do
    allow client other
    becomes "the policy arrives" cut outsider http://server/
    becomes "and lets both callers in" 200 other http://server/
    sleep 6
    firewall -I
    finally firewall -D
    start_load held client http://server/

    allow client
    start=$SECONDS
    becomes "under $target, a revocation takes effect" cut other http://server/
    expect "the loss shows" '^culvert_kube_watch_current 0' metrics_of n2
    # Keepalives alone would have found it after 30 s.
    ((SECONDS - start < 20)) || fail "the loss was not found through istiod's change"

    start_pod late
    becomes "a new pod is served" 200 client "http://$(ip_of late):8080/"
    closed n2 0
    finish_load "the other caller is undisturbed"

    policy admin DENY '[{to: [{operation: {paths: [/admin]}}]}]'
    becomes "a new DENY on a path closes its pod" cut client http://server/admin
    closed n2 1

    firewall -D
    becomes "with the watch back, it covers only that path" 200 client http://server/
    answers "which stays denied" 403 client http://server/admin
    expect "the watch is current" '^culvert_kube_watch_current 1' metrics_of n2
    closed n2 0
    k delete authorizationpolicy admin >/dev/null
done
