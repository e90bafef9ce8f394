#!/usr/bin/env bash
# meshbench against the real cluster: load from four pods, and each way in which a study can fail.
# Run under `cluster.sh exec`, after `cargo xtask cluster-bench --local --keep`.
#   bench-check.sh MESHBENCH
meshbench=$(readlink -f "$1")
cd "$(dirname "$0")/../.." || exit
source deploy/cluster/lib.sh

out=$scratch/out
# Two checks alter the cluster, and must leave it as it was even if they fail.
trap 'kubectl uncordon n2 >/dev/null; kubectl delete configmap --namespace kube-system --selector bench-check >/dev/null
    rm -rf "$scratch"' EXIT
ours() { kubectl get namespaces --selector app.kubernetes.io/managed-by=meshbench --output name; }
study=("$meshbench" run encryption --out "$out" --measures stream-across-nodes --duration 1s)

# printed WHAT PATTERN: the last command said this, and left no namespace.
printed() {
    grep -qE -- "$2" "$scratch/printed" || fail "$1: expected /$2/ in: $(<"$scratch/printed")"
    [[ -z $(ours) ]] || fail "$1: namespaces are left"
    pass "$1"
}

# ends WHAT STATUS PATTERN COMMAND...
ends() {
    local status=0
    timeout 150 "${@:4}" &>"$scratch/printed" || status=$?
    ((status == $2)) || fail "$1: status $status, after: $(<"$scratch/printed")"
    printed "$1" "$3"
}

# A copy of the kubeconfig, with one setting changed.
altered() {
    cp "$KUBECONFIG" "$scratch/config"
    kubectl --kubeconfig "$scratch/config" config set "$@" >/dev/null
    echo "KUBECONFIG=$scratch/config"
}

# A user with no more than the documented rights.
kubectl apply -f deploy/meshbench/clusterrole.yaml >/dev/null
kubectl create clusterrolebinding meshbench --clusterrole meshbench --user bench --dry-run=client -o yaml |
    kubectl apply -f - >/dev/null
as_bench() { altered users.local.act-as bench; }

[[ -n $(ours) ]] || fail "--keep left no namespace"
ends "cleanup removes what --keep left" 0 '^Removed meshbench-' env "$(as_bench)" "$meshbench" cleanup --context local

ends "four pods merge to the server's count" 0 '^The server counted' \
    env "$(as_bench)" "$meshbench" load --context local --out "$out" --pods 4 --rate 400 --duration 3s
counted=$(sed -n 's/^The server counted //p' "$scratch/printed" | tr -dc 0-9)
jq -e ".DurationHistogram.Count == $counted and $counted > 0 and .Pods.Count == 4" "$out/result.json" >/dev/null ||
    fail "result.json does not have the $counted calls that the server counted"

ends "a pod's missed threshold fails the load" 1 'thresholds were missed: p50<1us in pod 0' \
    "$meshbench" load --context local --out "$out" --pods 1 --duration 1s -- -warmup 2s -threshold 'p50<1us'
jq -e '.Pods.Late == []' "$out/result.json" >/dev/null || fail "the warm-up made a pod late"

ends "the current context is not assumed" 1 'never assumed' "${study[@]}"
study+=(--context local)
ends "an unreachable cluster" 1 'cannot be reached' env "$(altered clusters.local.server https://127.0.0.1:1)" "${study[@]}"
ends "missing rights" 1 'lacks these rights: create namespaces' env "$(altered users.local.act-as nobody)" "${study[@]}"
ends "a missing image" 1 ':absent cannot be pulled' "${study[@]}" --tag absent
ends "Pod Security" 1 'Pod Security refused.*enforce=privileged' \
    "${study[@]}" --namespace-label pod-security.kubernetes.io/enforce=baseline
kubectl cordon n2 >/dev/null
ends "a node that takes no pod" 1 'cannot be scheduled.*uncordon' "${study[@]}" --nodes n1,n2
kubectl uncordon n2 >/dev/null

kubectl create configmap cilium-config --namespace kube-system --from-literal enable-wireguard=true >/dev/null
kubectl label configmap cilium-config --namespace kube-system bench-check= >/dev/null
ends "a CNI that only claims to encrypt fails its proof" 1 'Cilium, WireGuard.* failed its proof: .* not encrypted' \
    "${study[@]}" --variants cni --rounds 1
kubectl delete configmap cilium-config --namespace kube-system >/dev/null

# The last study's progress must not pass for this one's.
: >"$scratch/printed"
env "$(as_bench)" "${study[@]}" --variants culvert --rounds 100 &>"$scratch/printed" &
expect "the shipped role lets a study start sidecars" '^Proved Culvert' cat "$scratch/printed"
expect "a study is under way" '^\[1/' cat "$scratch/printed"
"$meshbench" cleanup --context local >"$scratch/cleanup"
[[ $(<"$scratch/cleanup") == *'it is running'* && -n $(ours) ]] || fail "cleanup took a running study: $(<"$scratch/cleanup")"
pass "cleanup leaves a running study alone"
kill -INT $!
wait $! || (($? == 130)) || fail "Ctrl-C: $(<"$scratch/printed")"
jq -e '.runs | length > 0' "$out/summary.json" >/dev/null || fail "Ctrl-C lost the finished runs"
printed "Ctrl-C keeps the finished runs" '^Interrupted'
