# shellcheck shell=bash
# Rules that cannot refuse a caller cut none of its connections.
source deploy/cluster/lib.sh

start_with chart
admin='[{to: [{operation: {paths: [/admin]}}]}]'
start_load held client http://server/
start_load held outsider http://server/

policy audit AUDIT "$admin"
apply <<END
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata: {name: trial, annotations: {istio.io/dry-run: "true"}}
spec: {selector: {matchLabels: {app: server}}, action: DENY, rules: $admin}
END
reported() { status other http://server/admin >/dev/null && log_of n2; }
expect "the dry run is reported" 'checks/trial' reported
expect "and so is the audit" 'checks/audit' reported
answers "neither refuses the request" 200 other http://server/admin

policy others DENY '[{from: [{source: {principals: [cluster.local/ns/checks/sa/other]}}], to: [{operation: {paths: [/admin]}}]}]'
becomes "a rule for another caller is enforced" 403 other http://server/admin
sleep 2
finish_load "the open connections were left alone"
