# shellcheck shell=bash
# Culvert on n1 and ztunnel on n2: traffic and policy in both directions.
source deploy/cluster/lib.sh

start_with ztunnel
# shellcheck disable=SC2119 # It needs no flags here.
culvert_on_n1

require_mtls
answers "Culvert calls ztunnel" 200 client http://server/
answers "ztunnel calls Culvert" 200 server http://client/
expect "ztunnel sees the identity from Culvert" 'src.identity="[^"]*/sa/client".*direction="inbound"' log_of n2
expect "Culvert sees the identity from ztunnel" 'src.identity="[^"]*/sa/server".*direction="inbound"' log_of n1
for call in "client http://server/" "server http://client/"; do
    expect "$call echoes 200 calls of 256 KiB" '^Code 200 : 200 ' \
        k exec "${call% *}" -- fortio load -qps 0 -c 8 -n 200 -timeout 30s -payload-size 262144 -httpbufferkb 512 "${call#* }"
done

deny client server
becomes "ztunnel refuses a caller behind Culvert" cut client http://server/
expect "as a policy rejection" 'sa/client".*policy rejection' log_of n2
answers "and allows another" 200 other http://server/
deny other client
becomes "Culvert refuses a caller behind ztunnel" cut other http://client/
expect "as a policy rejection" 'sa/other".*policy rejection' log_of n1
answers "and allows another" 200 server http://client/
