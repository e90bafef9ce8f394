# shellcheck shell=bash
# A CUSTOM policy, which has no provider here, refuses only the requests that it covers.
source deploy/cluster/lib.sh

start_with chart
finally kubectl -n istio-system delete authorizationpolicy external --ignore-not-found
kubectl apply -f - >/dev/null <<END
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata: {name: external, namespace: istio-system}
spec:
  action: CUSTOM
  provider: {name: opa}
  rules: [{to: [{operation: {hosts: [server], paths: [/admin]}}]}]
END
becomes "a covered request is refused" 403 client http://server/admin
start_load new client http://server/
start_load new server http://client/
answers "another path is served" 200 client http://server/orders
answers "and another host" 200 server http://client/admin
closed n2 2
expect "the log names the policy" 'istio-system/external' log_of n2
finish_load "other calls are served"
