# shellcheck shell=bash
# Path and JWT rules with no waypoint, through our chart.
source deploy/cluster/lib.sh

start_with chart
pod="http://$(ip_of server):8080"

apply <<END
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata: {name: paths}
spec:
  selector: {matchLabels: {app: server}}
  rules:
    - to: [{operation: {paths: ["/public/*"]}}]
    - from: [{source: {principals: [cluster.local/ns/checks/sa/client]}}]
      to: [{operation: {methods: [GET], paths: [/admin]}}]
END
becomes "the path rule arrives" 403 other http://server/admin
for url in http://server "$pod"; do
    for caller in other outsider; do
        answers "$caller may not get $url/admin" 403 "$caller" "$url/admin"
        answers "$caller may get $url/public/a" 200 "$caller" "$url/public/a"
    done
    answers "client may get $url/admin" 200 client "$url/admin"
done
answers "client may not post there" 403 client -X POST http://server/admin
answers "dot segments do not help" 403 other http://server/public/%2e%2e/admin
answers "a pod that the policy does not select is left alone" 200 other http://client/admin

k label pod other app=server --overwrite >/dev/null
becomes "the policy follows a pod's labels" 403 outsider "http://$(ip_of other):8080/admin"
k label pod other app=other --overwrite >/dev/null
becomes "and leaves with them" 200 outsider "http://$(ip_of other):8080/admin"

base64url() { basenc --base64url -w0 | tr -d =; }
# token KEY SECONDS-LEFT SUBJECT
token() {
    local claims="{\"iss\":\"issuer.test\",\"sub\":\"$3\",\"exp\":$((EPOCHSECONDS + $2))}" signed
    signed=$(printf '{"alg":"RS256"}' | base64url).$(printf %s "$claims" | base64url)
    echo "Authorization: Bearer $signed.$(printf %s "$signed" | openssl dgst -sha256 -sign "$scratch/$1" | base64url)"
}
for key in issuer stranger; do openssl genrsa -out "$scratch/$key" 2048; done
modulus=$(openssl rsa -in "$scratch/issuer" -noout -modulus | cut -d= -f2 | basenc --base16 -d | base64url)

apply <<END
apiVersion: security.istio.io/v1
kind: RequestAuthentication
metadata: {name: issuer}
spec:
  selector: {matchLabels: {app: server}}
  jwtRules: [{issuer: issuer.test, jwks: '{"keys":[{"kty":"RSA","e":"AQAB","n":"$modulus"}]}'}]
---
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata: {name: tokens}
spec:
  selector: {matchLabels: {app: server}}
  rules: [{from: [{source: {requestPrincipals: [issuer.test/owner]}}]}]
END
becomes "the JWT rule arrives" 200 client -H "$(token issuer 600 owner)" http://server/orders
for call in "client http://server/orders" "other $pod/orders" "outsider http://server/orders"; do
    caller=${call% *} url=${call#* }
    answers "$call with the owner's token" 200 "$caller" -H "$(token issuer 600 owner)" "$url"
    answers "$call with another's" 403 "$caller" -H "$(token issuer 600 guest)" "$url"
    answers "$call with none" 403 "$caller" "$url"
    answers "$call with an expired one" 401 "$caller" -H "$(token issuer -600 owner)" "$url"
    answers "$call with a forged one" 401 "$caller" -H "$(token stranger 600 owner)" "$url"
done

# istiod's copy of these policies refuses everything, so a proxy that served before its watch had synced would show.
start_load new client http://server/admin
kubectl -n istio-system rollout restart daemonset/ztunnel >/dev/null
settled
finish_load "the proxies restarted under HTTP rules"

use ztunnel
answers "back on ztunnel, the HTTP rules allow nothing" cut client http://server/admin
