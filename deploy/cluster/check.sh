#!/usr/bin/env bash
# Runs the named checks, or all. Each sets up the node proxy that it needs. Run under `cluster.sh exec`.
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")/../.."
checks=deploy/cluster/checks
all=(ambient dns istioctl metrics restarts rollout rollback hand-over mixed parity l7 waypoint egress sidecar
    service-entries peer-authentication unsynced-watch abandoned-rollout lost-watch dry-run custom mesh-config)
(($#)) || set -- "${all[@]}"

die() { echo "error: $*" >&2 && exit 1; }
for name; do [[ -f $checks/$name.sh ]] || die "there is no check called $name; give any of: ${all[*]}"; done
[[ -d ${STATE:?}/istio-charts ]] || die "Istio is not installed; see \`cargo xtask cluster istio\`"
[[ -f $STATE/images/culvert.tar ]] || die "the nodes lack our images; run \`cargo xtask cluster load\`"

failed=()
for name; do
    echo "== $name"
    if ! bash "$checks/$name.sh"; then
        failed+=("$name")
        kubectl -n istio-system logs -l app=ztunnel --prefix --tail=2000 >"$STATE/log/check-$name.log" || true
    fi
done
((${#failed[@]} == 0)) || die "failed: ${failed[*]}. The node proxies' logs are in $STATE/log"
echo "passed: $*"
