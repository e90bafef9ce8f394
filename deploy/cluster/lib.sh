# shellcheck shell=bash
# What the checks share. They run at the top of the checkout.
set -euo pipefail
scratch=$(mktemp -d)
cleanups=()

# finally COMMAND...: runs it when the check ends, however that is. The last one given runs first.
finally() { cleanups=("${*@Q}" "${cleanups[@]}"); }
clean_up() {
    local command
    for command in "${cleanups[@]}"; do (eval "$command") &>/dev/null || true; done
    rm -rf "$scratch"
}
trap clean_up EXIT

k() { kubectl -n checks "$@"; }
apply() { k apply -f - >/dev/null; }
pass() { echo "[${SECONDS}s] ok: $*"; }
fail() { echo "[${SECONDS}s] FAIL: $*" && exit 1; }

# expect WHAT PATTERN COMMAND...: runs the command until a line of its output matches, as changes take time to arrive.
expect() {
    local end=$((SECONDS + 60)) output
    until output=$("${@:3}" 2>&1 || true) && grep -qE -- "$2" <<<"$output"; do
        ((SECONDS < end)) || fail "$1: expected /$2/ from \`${*:3}\`, which printed: $(tail -n 20 <<<"$output")"
        sleep 0.5
    done
    pass "$1"
}

# The node proxy

rolled_out() { kubectl -n istio-system rollout status "$1" --timeout=300s >/dev/null; }

# Succeeds once the replaced proxies have gone too.
settled() {
    local end=$((SECONDS + 120))
    rolled_out daemonset/ztunnel
    until [[ $(kubectl -n istio-system get pods -l app=ztunnel -o name | wc -l) == 2 ]]; do
        ((SECONDS < end)) || fail "the old proxies did not exit"
        sleep 0.5
    done
}

# release ztunnel|culvert|chart [FLAG...]: Istio's chart with either image, or our chart with HTTP and JWT rules on.
release() {
    local istio=("$STATE/istio-charts/ztunnel" --set profile=ambient) build arguments
    # The tag never changes, so this is what rolls a newly loaded image out.
    build=(--set-string "podAnnotations.build=$(cksum <"$STATE/images/culvert.tar")")
    case $1 in
    ztunnel) arguments=("${istio[@]}" --set image=localhost/ztunnel:dev) ;;
    culvert) arguments=("${istio[@]}" --values deploy/istio/ztunnel-values.yaml "${build[@]}") ;;
    chart) arguments=(deploy/charts/culvert --set image=localhost/culvert:dev "${build[@]}") ;;
    esac
    # With SURGE=2, a rollout that gets stuck has reached both nodes.
    arguments+=(--set updateStrategy.rollingUpdate.maxSurge="${SURGE:-1}")
    helm upgrade ztunnel "${arguments[@]}" --namespace istio-system --reset-values "${@:2}" >/dev/null
}

use() { release "$1" && settled; }
proxy_on() { kubectl -n istio-system get pods -l app=ztunnel --field-selector "spec.nodeName=$1" -o 'jsonpath={.items[*].metadata.name}'; }
log_of() { kubectl -n istio-system logs "$(proxy_on "$1")" --since="$((SECONDS + 1))s"; }
metrics_of() { kubectl get --raw "/api/v1/namespaces/istio-system/pods/$(proxy_on "$1"):15020/proxy/metrics"; }

# culvert_on_n1 [FLAG...]: while both nodes run ztunnel, replaces only that one.
culvert_on_n1() {
    release culvert --set updateStrategy.type=OnDelete --set updateStrategy.rollingUpdate=null "$@"
    kubectl -n istio-system delete pod "$(proxy_on n1)" >/dev/null
    expect "n1 runs Culvert" '^istio_build.*tag="culvert' metrics_of n1
    expect "n2 runs ztunnel" '^localhost/ztunnel:dev$' \
        kubectl -n istio-system get pod "$(proxy_on n2)" -o 'jsonpath={.spec.containers[0].image}'
}

# closed NODE COUNT
closed() { expect "$1 has $2 workloads that fail closed" "^culvert_failed_closed_workloads $2\$" metrics_of "$1"; }

# successor_logs NODE PATTERN: waits until the node has a second proxy, and that has logged this.
successor_logs() { expect "the new proxy on $1 says \"$2\"" "$2" successor_log "$1"; }
successor_log() {
    local pods
    mapfile -t pods < <(kubectl -n istio-system get pods -l app=ztunnel --field-selector "spec.nodeName=$1" \
        --sort-by=.metadata.creationTimestamp -o name)
    kubectl -n istio-system logs "${pods[1]:-none}"
}

# The pods of workloads.yaml

ip_of() { k get pod "$1" -o 'jsonpath={.status.podIP}'; }
fetch() { k exec "$1" -- fortio curl -timeout 5s "${@:2}"; }

# status POD [FLAG...] URL: the HTTP status, or `cut` if the connection was closed or reset without one.
status() {
    local output
    output=$(fetch "$@" 2>&1 || true)
    if [[ $output =~ HTTP/1\.1\ ([0-9]{3}) ]]; then
        echo "${BASH_REMATCH[1]}"
    elif [[ $output =~ reset|closed|EOF|eof|broken\ pipe ]]; then
        echo cut
    else
        echo "$output"
    fi
}

# becomes|answers WHAT STATUS POD [FLAG...] URL: the first waits for a change to arrive, and the second tries once.
becomes() { expect "$1" "^$2\$" status "${@:3}"; }
answers() {
    local got
    got=$(status "${@:3}")
    [[ $got == "$2" ]] || fail "$1: expected $2, and got $got"
    pass "$1"
}

# start_with PROXY: that node proxy, the pods, and no policy.
start_with() {
    use "$1"
    sed "s|localhost/loadgen:dev|${WORKLOAD_IMAGE:?}|" deploy/cluster/workloads.yaml | apply
    k delete authorizationpolicies,peerauthentications,requestauthentications,serviceentries --all >/dev/null
    k wait --for=condition=Ready pods --all --timeout=180s >/dev/null
    becomes "client on n1 reaches server on n2" 200 client http://server/
    becomes "server on n2 reaches client on n1" 200 server http://client/
}

require_mtls() {
    apply <<END
apiVersion: security.istio.io/v1
kind: PeerAuthentication
metadata: {name: strict}
spec: {mtls: {mode: STRICT}}
END
    becomes "STRICT refuses plaintext on n2" cut outsider http://server/
    becomes "STRICT refuses plaintext on n1" cut outsider http://client/
}

# policy NAME ACTION RULES: for the pod called server.
policy() {
    apply <<END
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata: {name: $1}
spec: {selector: {matchLabels: {app: server}}, action: $2, rules: $3}
END
}

# start_pod NAME: one more in the mesh, on n2.
start_pod() {
    k delete pod "$1" --ignore-not-found >/dev/null
    finally k delete pod "$1"
    k run "$1" --image="$WORKLOAD_IMAGE" --overrides='{"spec": {"nodeName": "n2", "terminationGracePeriodSeconds": 1}}' \
        -- server >/dev/null
    k wait --for=condition=Ready "pod/$1" --timeout=120s >/dev/null
}

# deny CALLER TARGET
deny() {
    apply <<END
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata: {name: deny-$1-$2}
spec:
  selector: {matchLabels: {app: $2}}
  action: DENY
  rules: [{from: [{source: {principals: [cluster.local/ns/checks/sa/$1]}}]}]
END
}

# Load, through the REST API of the pods' own servers

rest() { fetch "$1" -timeout 60s "http://127.0.0.1:8080/fortio/$2" 2>/dev/null; }

# start_load new|held|reused POD URL: 100 calls a second, each on a new connection, or all on the same four, or on
# four at a time that the server may end.
start_load() {
    local run="rest/run?url=$3&qps=100&c=4&uniform=on&timeout=10s&t=on&async=on&save=on&log-errors=on&labels=$1"
    [[ $1 != new ]] || run+="&connection-reuse=1:1"
    rest "$2" "$run" | jq -er --arg run "$*" '"\(.RunID) \(.ResultID) \($run)"' >>"$scratch/runs"
    finally stop_load
}

stop_load() {
    local id pod
    while read -r id _ _ pod _; do rest "$pod" "rest/stop?runid=$id&wait=on" >/dev/null || true; done <"$scratch/runs"
}

# finish_load WHAT: stops every run, and fails if any call did.
finish_load() {
    local result kind pod url calls good sockets summary verdict=pass
    stop_load
    while read -r _ result kind pod url; do
        read -r calls good sockets < <(rest "$pod" "data/$result.json" |
            jq -r '"\(.DurationHistogram.Count) \(.RetCodes["200"] // 0) \(.SocketCount)"')
        summary+=$'\n'"    $pod to $url: $((calls - good)) of $calls calls failed, on $sockets connections"
        if ! ((calls > 0 && good == calls)); then
            summary+=$'\n'$(k logs "$pod" --tail=100 | grep -E '"level":"(err|warn)' | tail -n 4 || true)
            verdict=fail
        fi
        case $kind in
        new) ((sockets >= calls)) || verdict=fail ;;
        held) ((sockets == 4)) || verdict=fail ;;
        esac
    done <"$scratch/runs"
    : >"$scratch/runs"
    "$verdict" "$1$summary"
}
