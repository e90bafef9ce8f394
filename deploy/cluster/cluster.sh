#!/usr/bin/env bash
# Kubernetes in three jails: cp (the control plane and a switch), n1 and n2. None has a route out.
#   STATE=DIR [KINDNET=MANIFEST] cluster.sh up ARCHIVE... | down | load ARCHIVE... | exec COMMAND...
set -euo pipefail
: "${STATE:?}"
PATH=$PATH:/usr/sbin:/sbin
here=$(dirname "$(readlink -f "$0")")
jail=$here/jail.sh pki=$STATE/pki log=$STATE/log api=10.250.0.1 plugins=${CNI_BIN:-/usr/lib/cni}

die() { echo "error: $*" >&2 && exit 1; }
say() { echo "[${SECONDS}s] $*"; }
on() { "$jail" exec "$1" env -i HOME="$STATE" PATH="$PATH" "${@:2}"; }
spawn() { on "$1" setsid -f "${@:2}" </dev/null >"$log/$1-$2.log" 2>&1; }
import() { on "$1" ctr -n k8s.io images import - <"$2" >/dev/null; }

# Clients keep the machine's files, and take only the control plane's network.
client=(nsenter --net=/run/netns/kc-cp env -u HTTPS_PROXY -u https_proxy KUBECONFIG="$pki/admin.conf"
    KUBECACHEDIR="$STATE/cache" PATH="$STATE/istio-bin:$PATH")
kubectl() { "${client[@]}" kubectl "$@"; }

await() {
    local end=$((SECONDS + 180))
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < end)) || die "timed out on \`$*\`; the logs are in $log"
        sleep 0.5
    done
}

preflight() {
    local path
    [[ ! -e /run/netns/kc-cp ]] || die "a cluster is up already; take it down first"
    [[ -x $plugins/ptp ]] || die "$plugins has no CNI plugins (Debian: containernetworking-plugins); set CNI_BIN"
    [[ $STATE =~ ^[[:alnum:]/._-]+$ ]] || die "$STATE goes into mount options; use only letters, digits and /._-"
    for path in "$STATE" "$plugins" "$(command -v etcd)" "$(command -v kubelet)" "$(command -v kube-apiserver)"; do
        case $(readlink -m "$path") in
        /etc/* | /opt/* | /run/* | /var/lib/* | /var/log/*)
            die "nodes cannot see $path, as they have their own /etc, /opt, /run, /var/lib and /var/log; move it"
            ;;
        esac
    done
}

# certify NAME SUBJECT [ALTERNATIVE-NAMES]: a key, a certificate and a kubeconfig.
certify() {
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 7 -subj "$2" \
        -CA "$pki/ca.crt" -CAkey "$pki/ca.key" -keyout "$pki/$1.key" -out "$pki/$1.crt" \
        -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=serverAuth,clientAuth \
        ${3:+-addext "subjectAltName=$3"} 2>>"$log/openssl.log"
    install -m 600 /dev/stdin "$pki/$1.conf" <<END
apiVersion: v1
kind: Config
current-context: local
clusters: [{name: local, cluster: {server: "https://$api:6443", certificate-authority: $pki/ca.crt}}]
users: [{name: local, user: {client-certificate: $pki/$1.crt, client-key: $pki/$1.key}}]
contexts: [{name: local, context: {cluster: local, user: local}}]
END
}

start_control_plane() {
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 7 -subj /CN=local-ca \
        -keyout "$pki/ca.key" -out "$pki/ca.crt" 2>"$log/openssl.log"
    openssl genrsa -out "$pki/sa.key" 2048
    certify admin /O=system:masters/CN=admin
    certify apiserver /CN=apiserver "IP:$api,IP:10.96.0.1,DNS:kubernetes.default.svc"
    "$jail" start cp
    ip -n kc-cp link add switch type bridge
    ip -n kc-cp address add "$api/24" dev switch
    ip -n kc-cp link set switch up
    spawn cp etcd --data-dir /run/etcd --listen-client-urls http://127.0.0.1:2379 \
        --advertise-client-urls http://127.0.0.1:2379 --listen-peer-urls http://127.0.0.1:2380
    # This jail has no kube-proxy, so webhooks are reached by endpoint. Node names do not resolve.
    spawn cp kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address="$api" --advertise-address="$api" \
        --service-cluster-ip-range=10.96.0.0/16 --authorization-mode=Node,RBAC --allow-privileged \
        --client-ca-file="$pki/ca.crt" \
        --tls-cert-file="$pki/apiserver.crt" --tls-private-key-file="$pki/apiserver.key" \
        --service-account-issuer=https://kubernetes.default.svc.cluster.local \
        --api-audiences=https://kubernetes.default.svc.cluster.local,kubernetes.default.svc \
        --service-account-key-file="$pki/sa.key" --service-account-signing-key-file="$pki/sa.key" \
        --kubelet-client-certificate="$pki/admin.crt" --kubelet-client-key="$pki/admin.key" \
        --kubelet-preferred-address-types=InternalIP --enable-aggregator-routing
    await kubectl get --raw /readyz
    spawn cp kube-controller-manager --kubeconfig="$pki/admin.conf" --leader-elect=false --secure-port=0 \
        --service-account-private-key-file="$pki/sa.key" --root-ca-file="$pki/ca.crt" \
        --flex-volume-plugin-dir=/var/lib/flexvolume
    spawn cp kube-scheduler --kubeconfig="$pki/admin.conf" --leader-elect=false --secure-port=0
}

# Node N is 10.250.0.1N, and its pods are 10.244.N.0/24.
connect_node() {
    local node=n$1 address=10.250.0.1$1
    ip -n kc-cp link add "$node" type veth peer name eth0 netns "kc-$node"
    ip -n kc-cp link set "$node" master switch up
    ip -n kc-cp route add "10.244.$1.0/24" via "$address"
    ip -n "kc-$node" address add "$address/24" dev eth0
    ip -n "kc-$node" link set eth0 up
    ip -n "kc-$node" route add 10.96.0.0/16 dev eth0 # Services, in place of a default route
    on "$node" sysctl -qw net.ipv4.ip_forward=1
    on "$node" mkdir -p /opt/cni/bin /etc/cni/net.d
    on "$node" sh -c 'rm -f /etc/cni/net.d/*'
    on "$node" cp "$plugins/loopback" /opt/cni/bin
    if [[ -z ${KINDNET:-} ]]; then route_pods "$1"; fi
}

# The pods' network, unless kindnet makes it.
route_pods() {
    local node=n$1 other=$((3 - $1))
    ip -n "kc-$node" route add "10.244.$other.0/24" via "10.250.0.1$other"
    on "$node" cp "$plugins"/{ptp,host-local} /opt/cni/bin
    on "$node" sh -c 'cat >/etc/cni/net.d/10-local.conflist' <<END
{"cniVersion": "1.0.0", "name": "local", "plugins": [{"type": "ptp", "ipMasq": false,
  "ipam": {"type": "host-local", "ranges": [[{"subnet": "10.244.$1.0/24"}]], "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
}

# kindnet exits if IPsec cannot be set up, so the kernel is asked first.
start_kindnet() {
    local number refusal ipsec=false
    if refusal=$(unshare --net sh -c 'ip link add probe type xfrm dev lo if_id 1 &&
        ip xfrm state add src 192.0.2.1 dst 192.0.2.2 proto esp spi 1 enc "cbc(aes)" 0123456789abcdef' 2>&1); then
        ipsec=true
    else
        say "kindnet runs without IPsec, which this kernel refuses: $refusal"
    fi
    for number in 1 2; do
        await kubectl patch node "n$number" --patch "{\"spec\": {\"podCIDR\": \"10.244.$number.0/24\"}}"
        on "n$number" mkdir -p /run/nri /run/netns
    done
    sed -E "s|image: .*|image: localhost/kindnet:dev|; s|--ipsec-overlay=\w+|--ipsec-overlay=$ipsec|" "$KINDNET" |
        kubectl apply -f - >/dev/null
    await kubectl -n kube-system rollout status daemonset/kindnet --timeout=5s
    say "kindnet is ready"
}

# start_node NUMBER ARCHIVE...
start_node() {
    local node=n$1 address=10.250.0.1$1 archive
    certify "$node" "/O=system:nodes/CN=system:node:$node" "IP:$address"
    "$jail" start "$node"
    connect_node "$1"
    # Nothing here lowers an OOM score or raises a limit, so that root needs no CAP_SYS_RESOURCE.
    cat >"$STATE/$node/containerd.toml" <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:dev"
  restrict_oom_score_adj = true
END
    cat >"$STATE/$node/kubelet.yaml" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
clusterDNS: [10.96.0.10]
clusterDomain: cluster.local
resolvConf: ""
tlsCertFile: $pki/$node.crt
tlsPrivateKeyFile: $pki/$node.key
authentication: {x509: {clientCAFile: $pki/ca.crt}}
volumePluginDir: /var/lib/flexvolume
imageGCHighThresholdPercent: 100 # a collected image could not be pulled again
evictionHard: {memory.available: 100Mi}
END
    spawn "$node" containerd --config "$STATE/$node/containerd.toml"
    await on "$node" ctr version
    for archive in "${@:2}"; do import "$node" "$archive"; done
    spawn "$node" kubelet --config "$STATE/$node/kubelet.yaml" --kubeconfig "$pki/$node.conf" --node-ip "$address" \
        --housekeeping-interval="${HOUSEKEEPING:-10s}"
    # A conntrack maximum of 0 leaves the machine's alone.
    spawn "$node" kube-proxy --kubeconfig "$pki/admin.conf" --proxy-mode=iptables --cluster-cidr=10.244.0.0/16 \
        --conntrack-max-per-core=0 --oom-score-adj=0
}

up() {
    preflight
    mkdir -p "$log"
    install -d -m 700 "$pki"
    trap down EXIT
    start_control_plane
    say "the API server is ready"
    start_node 1 "$@"
    start_node 2 "$@"
    if [[ -n ${KINDNET:-} ]]; then start_kindnet; fi
    await kubectl wait --for=condition=Ready node/n1 node/n2 --timeout=5s
    say "the nodes are ready"
    kubectl apply -f "$here/coredns.yaml" >/dev/null
    await kubectl -n kube-system rollout status deployment/coredns --timeout=5s
    say "DNS is ready"
    trap - EXIT
}

down() {
    local name
    [[ -f $pki/sa.key ]] || return 0
    for name in n1 n2 cp; do "$jail" stop "$name"; done
    rm -rf "$pki" "$STATE"/{cache,istio-bin,istio-charts,gateway-api.yaml}
}

require_cluster() { "$jail" alive cp || die "no cluster is running from $STATE; see \`cargo xtask cluster up\`"; }

action=$1
shift
case $action in
up)
    # systemd owns a v2 tree, so ask it for a part. It removes the scope when the last jail has ended.
    if [[ -e /sys/fs/cgroup/cgroup.controllers && -d /run/systemd/system ]]; then
        exec systemd-run --quiet --collect --scope --slice-inherit --property=Delegate=yes \
            --description="Culvert's local cluster" "$here/cluster.sh" _up "$@"
    fi
    up "$@"
    ;;
_up) up "$@" ;;
down) down ;;
load)
    require_cluster
    for archive; do
        import n1 "$archive"
        import n2 "$archive"
    done
    ;;
exec)
    require_cluster
    exec "${client[@]}" "$@"
    ;;
*) die "$action is not up, down, load or exec" ;;
esac
