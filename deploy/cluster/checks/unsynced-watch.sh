# shellcheck shell=bash
# A proxy that may not read the policies opens no denied path, with a predecessor or without one.
source deploy/cluster/lib.sh
SURGE=2

start_with chart
policy admin DENY '[{to: [{operation: {paths: [/admin]}}]}]'
becomes "the path rule arrives" 403 client http://server/admin
old=$(proxy_on n2)

kubectl delete clusterrolebinding culvert-istio-system-ztunnel >/dev/null
finally use chart
start_load new client http://server/
kubectl -n istio-system rollout restart daemonset/ztunnel >/dev/null
successor_logs n2 "leaving the node's pods"
for _ in {1..8}; do
    for caller in client other outsider; do
        [[ $(status "$caller" http://server/admin) == 403 ]] || fail "$caller was not refused /admin"
    done
    sleep 2
done
pass "/admin stays denied while the rollout is stuck"
finish_load "other paths are served meanwhile"

kubectl -n istio-system delete pod "$old" >/dev/null
becomes "with the old proxy gone, the node's pods can call out" 200 server "http://$(ip_of outsider):8080/"
answers "and nobody can call in" cut outsider -timeout 15s http://server/admin
closed n2 2

use chart
becomes "with its rights back, the proxy serves" 200 client http://server/
answers "under the path rule" 403 client http://server/admin
