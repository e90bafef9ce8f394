# shellcheck shell=bash
# Restarting istiod or the CNI agent interrupts nothing, and changes arrive again afterwards.
source deploy/cluster/lib.sh

start_with culvert
require_mtls

for component in deployment/istiod daemonset/istio-cni-node; do
    start_load new client http://server/
    start_load new server http://client/
    start_load held client http://server/
    kubectl -n istio-system rollout restart "$component" >/dev/null
    rolled_out "$component"
    sleep 10
    settled
    finish_load "$component restarted"
done

start_load new client http://server/
start_load held server http://client/
kubectl -n istio-system scale deployment/istiod --replicas=0 >/dev/null
kubectl -n istio-system wait --for=delete pods -l app=istiod --timeout=120s >/dev/null
sleep 10
kubectl -n istio-system scale deployment/istiod --replicas=1 >/dev/null
rolled_out deployment/istiod
finish_load "istiod was away for over 10 s"

deny other server
becomes "a new policy arrives" cut other http://server/
k delete pod other >/dev/null
start_with culvert
becomes "a new pod is served" 200 other http://server/
expect "no proxy restarted" '^0 0$' \
    kubectl -n istio-system get pods -l app=ztunnel -o 'jsonpath={.items[*].status.containerStatuses[0].restartCount}'
