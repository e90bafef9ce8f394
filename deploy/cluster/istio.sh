#!/usr/bin/env bash
# Installs Istio ambient from its own charts, with the images on the nodes. Run under `cluster.sh exec`.
set -euo pipefail
charts=${STATE:?}/istio-charts

release() {
    helm upgrade --install "$1" "$charts/$2" --namespace istio-system --create-namespace \
        --set profile=ambient "${@:3}" >/dev/null
}

ready() {
    kubectl -n istio-system rollout status "$1" --timeout=300s >/dev/null
    echo "[${SECONDS}s] $1 is ready"
}

# Linkerd may have brought older ones.
if [[ -e $STATE/gateway-api.yaml ]]; then
    kubectl apply --server-side --force-conflicts -f "$STATE/gateway-api.yaml" >/dev/null
fi
release istio-base base
release istiod istio-control/istio-discovery --set image=localhost/pilot:dev --set global.hub=localhost \
    --set autoscaleEnabled=false --set env.CLOUD_PLATFORM=none \
    --set resources.requests.cpu=10m --set resources.requests.memory=128Mi
ready deployment/istiod
release istio-cni istio-cni --set image=localhost/install-cni:dev
release ztunnel ztunnel --set image=localhost/ztunnel:dev
ready daemonset/istio-cni-node
ready daemonset/ztunnel
