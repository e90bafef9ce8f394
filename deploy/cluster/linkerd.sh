#!/usr/bin/env bash
# Installs Linkerd from its own charts, with the images on the nodes. Run under `cluster.sh exec`.
#   linkerd.sh CHARTS
set -euo pipefail
charts=${1:?} pki=${STATE:?}/pki
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# In Linkerd's source, the charts lack their copy of `partials`.
release() {
    cp -rL "$charts/$1" "$scratch"
    if [[ ! -d $scratch/$1/charts ]]; then
        mkdir "$scratch/$1/charts"
        cp -rL "$charts/partials" "$scratch/$1/charts"
    fi
    helm upgrade --install "$1" "$scratch/$1" --namespace linkerd --create-namespace "${@:2}" >/dev/null
}

# One certificate is both the trust anchor and the issuer. It is kept, so that installing again cuts nothing.
[[ -e $pki/linkerd.crt ]] ||
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 7 -subj /CN=identity.linkerd.cluster.local \
        -keyout "$pki/linkerd.key" -out "$pki/linkerd.crt" 2>>"$STATE/log/openssl.log"

# Linkerd needs the Gateway API's CRDs, and brings its own unless Istio was given some.
if [[ -e $STATE/gateway-api.yaml ]]; then release linkerd-crds; else release linkerd-crds --set installGatewayAPI=true; fi
# The init container is root, since our images hold no file capabilities. A native sidecar needs no linkerd-await.
release linkerd-control-plane --set linkerdVersion=dev --set disableHeartBeat=true \
    --set controllerImage=localhost/linkerd-controller --set proxy.image.name=localhost/linkerd-proxy \
    --set proxyInit.runAsRoot=true --set proxy.nativeSidecar=true \
    --set-file identityTrustAnchorsPEM="$pki/linkerd.crt" \
    --set-file identity.issuer.tls.crtPEM="$pki/linkerd.crt" --set-file identity.issuer.tls.keyPEM="$pki/linkerd.key"
for name in identity destination proxy-injector; do
    kubectl -n linkerd rollout status "deployment/linkerd-$name" --timeout=300s >/dev/null
    echo "[${SECONDS}s] linkerd-$name is ready"
done
