# shellcheck shell=bash
# Replacing Culvert with Culvert cuts no connection, under either chart.
source deploy/cluster/lib.sh

# survives WHAT COMMAND...: holds connections open, between the nodes and within one, while the command rolls both.
survives() {
    local node
    start_load held client http://server/
    start_load held server http://client/
    start_load held other http://server/
    start_load held outsider http://server/
    start_load new client http://server/
    "${@:2}" >/dev/null
    settled
    sleep 1
    finish_load "$1"
    for node in n1 n2; do
        expect "$node took connections over" '^culvert_handover_units_total\{result="moved",role="receiver"\} [1-9]' \
            metrics_of "$node"
    done
}

for proxy in culvert chart; do
    if [[ $proxy == culvert ]]; then
        start_with culvert
    else
        survives "from Istio's chart to ours" release chart
        policy admin DENY "[{to: [{operation: {ports: ['8080'], paths: [/admin]}}]}]"
        finally k delete authorizationpolicy admin
        becomes "requests to server are inspected" 403 client http://server/admin
    fi
    survives "$proxy: helm upgrade" release "$proxy" --set-string podAnnotations.round=2
    survives "$proxy: helm rollback" helm rollback ztunnel --namespace istio-system
    survives "$proxy: kubectl rollout restart" kubectl -n istio-system rollout restart daemonset/ztunnel
done
answers "the rule still holds" 403 client http://server/admin
