# shellcheck shell=bash
# Culvert as the waypoint that `istioctl waypoint apply` makes, under Culvert and under ztunnel.
source deploy/cluster/lib.sh

[[ -e $STATE/gateway-api.yaml ]] || fail "this check needs \`cargo xtask cluster istio --gateway-api FILE\`"
start_with chart
kubectl delete namespace shop --ignore-not-found >/dev/null
finally helm uninstall waypoints --namespace istio-system
helm upgrade --install waypoints deploy/charts/culvert --namespace istio-system --set image=localhost/culvert:dev \
    --set nodeProxy.enabled=false --set waypoint.enabled=true >/dev/null
finally kubectl delete namespace shop
kubectl create namespace shop >/dev/null
kubectl label namespace shop istio.io/dataplane-mode=ambient >/dev/null

shop() { kubectl -n shop "$@"; }
ready() { shop rollout status "deployment/$1" --timeout=180s >/dev/null; }
waypoint_pod() { shop get pods -l gateway.networking.k8s.io/gateway-name --sort-by=.metadata.creationTimestamp -o 'jsonpath={.items[-1].metadata.name}'; }
waypoint_metrics() { kubectl get --raw "/api/v1/namespaces/shop/pods/$(waypoint_pod):15020/proxy/stats/prometheus"; }

# backend NAME REPLICAS
backend() {
    shop apply -f - >/dev/null <<END
apiVersion: apps/v1
kind: Deployment
metadata: {name: $1}
spec:
  replicas: $2
  selector: {matchLabels: {app: $1}}
  template:
    metadata: {labels: {app: $1}}
    spec:
      terminationGracePeriodSeconds: 5
      containers:
        - name: app
          image: $WORKLOAD_IMAGE
          args: [server]
          readinessProbe: {httpGet: {path: /, port: 8080}, periodSeconds: 1, timeoutSeconds: 5}
          lifecycle: {preStop: {sleep: {seconds: 3}}}
---
apiVersion: v1
kind: Service
metadata: {name: $1}
spec: {selector: {app: $1}, ports: [{name: http, port: 80, targetPort: 8080}, {name: grpc, port: 8079}]}
END
}
backend web 3
backend canary 1
istioctl waypoint apply --namespace shop --enroll-namespace --wait >/dev/null
for name in waypoint web canary; do ready "$name"; done
expect "the waypoint is Culvert" '^istio_build.*tag="culvert' waypoint_metrics

web='{group: "", kind: Service, name: web}'
shop apply -f - >/dev/null <<END
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {name: web}
spec:
  parentRefs: [{group: "", kind: Service, name: web, port: 80}]
  rules:
    - matches: [{path: {value: /canary}}]
      filters: [{type: URLRewrite, urlRewrite: {path: {type: ReplaceFullPath, replaceFullPath: /debug}}}]
      backendRefs: [{name: canary, port: 80}]
    - {matches: [{path: {value: /slow}}], timeouts: {request: 200ms}, backendRefs: [{name: web, port: 80}]}
    - backendRefs: [{name: web, port: 80}]
---
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata: {name: admin}
spec:
  targetRefs: [$web]
  action: DENY
  rules: [{from: [{source: {notPrincipals: [cluster.local/ns/checks/sa/server]}}], to: [{operation: {paths: [/admin], ports: ["80"]}}]}]
END

answering_pods() {
    for _ in {1..12}; do fetch client http://web.shop/debug 2>/dev/null; done | grep -oE 'web-[a-z0-9]+-[a-z0-9]+' | sort -u | wc -l
}
pod_url() { echo "http://$(shop get pods -l app=web --sort-by=.metadata.creationTimestamp -o 'jsonpath={.items[-1].status.podIP}'):8080$1"; }

for proxy in chart ztunnel; do
    echo "-- under $proxy"
    use "$proxy"
    expect "a route sends one path to another Service" 'canary-' fetch client http://web.shop/canary
    expect "requests reach all three endpoints" '^3$' answering_pods
    answers "a route's timeout holds" 504 client 'http://web.shop/slow?delay=2s'
    becomes "a policy on the Service refuses client" 403 client http://web.shop/admin
    answers "and allows server" 200 server http://web.shop/admin
    expect "gRPC passes" 'SERVING : 200$' k exec client -- fortio load -grpc -n 200 -c 1 -qps 0 web.shop:8079
    expect "requests are counted" '^istio_requests_total.*reporter="waypoint"' waypoint_metrics
    if [[ $proxy == chart ]]; then
        answers "the policy holds for the pod's address" 403 client "$(pod_url /admin)"
        answers "and in plaintext" 403 outsider "$(pod_url /admin)"
        answers "and leaves other paths open" 200 outsider "$(pod_url /)"
    fi

    start_load new client http://web.shop/
    start_load held other http://web.shop/
    shop rollout restart deployment/web >/dev/null
    ready web
    sleep 5
    finish_load "the backends were replaced"

    old=$(waypoint_pod)
    start_load new client http://web.shop/
    start_load reused other http://web.shop/
    shop rollout restart deployment/waypoint >/dev/null
    ready waypoint
    shop wait --for=delete "pod/$old" --timeout=60s >/dev/null
    finish_load "the waypoint was replaced"
done

shop apply -f - >/dev/null <<END
apiVersion: extensions.istio.io/v1alpha1
kind: WasmPlugin
metadata: {name: login}
spec: {targetRefs: [$web], url: "file:///login.wasm"}
END
becomes "an extension closes its Service" 403 client http://web.shop/
answers "and no other" 200 client http://canary.shop/
expect "an Event says why" 'wasmplugin/login.*needs Envoy' shop get events --field-selector reason=Unsupported
expect "so does a metric" '^culvert_unsupported_resources.*WasmPlugin.* 1$' waypoint_metrics

may_read() { kubectl auth can-i list authorizationpolicies --namespace "$1" --as system:serviceaccount:shop:waypoint; }
expect "the waypoint may not read another namespace" '^no$' may_read checks
shop patch gateway waypoint --type json \
    -p '[{"op": "add", "path": "/spec/listeners/0/allowedRoutes", "value": {"namespaces": {"from": "All"}}}]' >/dev/null
finally k label service server istio.io/use-waypoint- istio.io/use-waypoint-namespace-
k label service server istio.io/use-waypoint=waypoint istio.io/use-waypoint-namespace=shop >/dev/null
expect "until a Service there uses it" '^yes$' may_read checks
expect "which it then serves" "request from $(shop get pod "$(waypoint_pod)" -o 'jsonpath={.status.podIP}'):" \
    fetch client http://server/debug
