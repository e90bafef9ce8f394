# shellcheck shell=bash
# The root namespace, path normalization and trust domain aliases are those of istiod's MeshConfig.
source deploy/cluster/lib.sh

istiod() {
    helm upgrade istiod "$STATE/istio-charts/istio-control/istio-discovery" -n istio-system --reuse-values "$@" >/dev/null
}

# mesh_policy NAMESPACE RULES
mesh_policy() {
    kubectl apply -f - >/dev/null <<END
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata: {name: mesh, namespace: $1}
spec: {action: DENY, rules: $2}
END
}

restore() {
    kubectl delete authorizationpolicies -A --field-selector metadata.name=mesh
    helm rollback istiod "$revision" -n istio-system
    kubectl -n istio-system rollout restart deployment/istiod
    rolled_out deployment/istiod
}

start_with chart
# By default, //admin is refused whatever the mesh says.
release chart --set env.CULVERT_STRICTNESS=istio
settled
revision=$(helm status istiod -n istio-system -o json | jq .version)
finally restore

policy admin DENY '[{to: [{operation: {paths: [/admin]}}]}]'
policy old DENY '[{from: [{source: {principals: [old.test/ns/checks/sa/other]}}]}]'
becomes "the path rule arrives" 403 client http://server/admin
answers "by default, //admin is another path" 200 client http://server//admin
answers "and old.test another trust domain" 200 other http://server/

kubectl create namespace mesh-root --dry-run=client -o yaml | kubectl apply -f - >/dev/null
istiod --set meshConfig.pathNormalization.normalization=MERGE_SLASHES,meshConfig.rootNamespace=mesh-root \
    --set 'meshConfig.trustDomainAliases={old.test}'
becomes "MERGE_SLASHES holds" 403 client http://server//admin
becomes "a DENY on an aliased principal holds" 403 other http://server/

# istiod settles on a root namespace as it starts.
kubectl -n istio-system rollout restart deployment/istiod >/dev/null
rolled_out deployment/istiod
mesh_policy istio-system '[{}]'
mesh_policy mesh-root '[{to: [{operation: {ports: ["8080"], paths: [/secret]}}]}]'
becomes "a path rule in the root namespace holds everywhere" 403 server http://client/secret
answers "istio-system is a namespace like any other" 200 server http://client/
