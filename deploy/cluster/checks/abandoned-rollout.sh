# shellcheck shell=bash
# A pod that starts during a rollout is served after that rollout is undone.
source deploy/cluster/lib.sh
SURGE=2

# is_served BY
is_served() {
    settled
    [[ $(proxy_on n2) == "$survivor" ]] || fail "the old proxy did not survive"
    becomes "the new pod is reached through $1" 200 client "http://$(ip_of late):8080/"
    answers "and reaches others" 200 late http://client/
}

start_with ztunnel
survivor=$(proxy_on n2)
release chart --set env.KUBERNETES_SERVICE_HOST=127.0.0.1
successor_logs n2 "leaving the node's pods"
start_pod late
helm rollback ztunnel -n istio-system >/dev/null
is_served ztunnel

# This successor is in good health, so it does take new pods. Kubernetes is slow to believe in it.
use culvert
survivor=$(proxy_on n2)
finally use culvert
finally kubectl -n istio-system patch daemonset ztunnel -p '{"spec": {"minReadySeconds": 0}}'
kubectl -n istio-system patch daemonset ztunnel -p '{"spec": {"minReadySeconds": 600}}' >/dev/null
kubectl -n istio-system rollout restart daemonset/ztunnel >/dev/null
successor_logs n2 "received the node's pods"
start_pod late
kubectl -n istio-system rollout undo daemonset/ztunnel >/dev/null
kubectl -n istio-system patch daemonset ztunnel -p '{"spec": {"minReadySeconds": 0}}' >/dev/null
is_served Culvert
expect "which says why" "handed to a proxy which has gone" log_of n2
