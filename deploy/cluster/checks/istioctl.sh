# shellcheck shell=bash
# What `istioctl ztunnel-config` shows of Culvert.
source deploy/cluster/lib.sh

command -v istioctl >/dev/null || fail "this check needs istioctl beside Istio's other programs"
start_with culvert
deny other server
start_load held client http://server/
show() { istioctl ztunnel-config "$1" "$(proxy_on n2).istio-system" "${@:2}"; }

expect workloads "^checks +server +$(ip_of server) +n2 +None +HBONE" show workloads
expect services "^checks +server +$(k get service server -o 'jsonpath={.spec.clusterIP}') +None +1/1" show services
expect policies '^checks +deny-other-server +Deny +WorkloadSelector' show policies
expect certificates '^spiffe://cluster.local/ns/checks/sa/server +Leaf +Available +true' show certificates
expect "root certificates" '^spiffe://cluster.local/ns/checks/sa/server +Root +Available +true' show certificates
expect "inbound connections" '^server\.checks +Inbound +server\.checks:8080 +client\.checks:[0-9]+ +server\.checks\..* +HBONE' show connections
expect "outbound connections" '^client\.checks +Outbound +client\.checks:[0-9]+ +server\.checks:15008 +server\.checks\..* +HBONE' \
    istioctl ztunnel-config connections --node n1
expect "everything as JSON" '"certificates"' show all --output json
expect "the log level" 'current log level is .*info' show log
expect "a new log level" 'current log level is .*debug' show log --level debug
expect "a scope's log level" 'current log level is .*access=warn' show log --level access=warn
expect "the log level, reset" 'current log level is .*info$' show log --reset
finish_load "traffic went on meanwhile"
