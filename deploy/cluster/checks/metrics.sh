# shellcheck shell=bash
# A node proxy exports every metric of the Grafana dashboard, and counts a call with Istio's labels.
source deploy/cluster/lib.sh

start_with chart
release chart --set httpMetrics=true
settled
becomes "a request, to be counted" 200 client http://server/
deny other server
becomes "a denial, to be counted" cut other http://server/

mapfile -t names < <(grep -oE '\b(culvert|istio)_[a-z_]+' deploy/grafana/culvert.json | sort -u)
for name in "${names[@]}"; do
    expect "$name" "^${name}[{ ]" metrics_of n2
done

counted() { metrics_of n2 | grep '^istio_tcp_connections_opened_total' | grep 'source_principal="[^"]*/sa/client"'; }
for label in reporter=destination source_workload=client source_workload_namespace=checks destination_workload=server \
    destination_service=server.checks.svc.cluster.local connection_security_policy=mutual_tls; do
    expect "the client's call has $label" "[{,]${label%=*}=\"${label#*=}\"" counted
done
