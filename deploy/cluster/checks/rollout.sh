# shellcheck shell=bash
# Replacing the node proxy under load fails no new connection.
source deploy/cluster/lib.sh

start_with ztunnel
require_mtls

from=ztunnel
for to in culvert ztunnel chart culvert; do
    start_load new client http://server/
    start_load new server http://client/
    start_load new other http://server/
    use "$to"
    sleep 2
    finish_load "from $from to $to"
    from=$to
done
