#!/usr/bin/env bash
# A jail is a stand-in machine, with its own net, mount, PID, IPC, UTS and cgroup namespaces.
# Ending its PID 1 ends everything in it and drops its mounts.
#   STATE=DIR jail.sh start NAME | alive NAME | exec NAME COMMAND... | stop NAME
set -euo pipefail
: "${STATE:?}"
action=$1 name=$2
shift 2
dir=$STATE/$name netns=kc-$name
# shellcheck source=deploy/cluster/cgroups.sh
source "$(dirname "$0")/cgroups.sh"

alive() { [[ -s $dir/pid && /proc/$(<"$dir/pid")/ns/net -ef /run/netns/$netns ]]; }

# Private copies of what nodes write to, so that charts can keep their default paths.
mount_folders() {
    mount -t tmpfs -o mode=755 tmpfs /run
    mount -t tmpfs tmpfs /dev/shm
    mount -t overlay overlay -o "lowerdir=/etc,upperdir=$dir/etc,workdir=$dir/etc.work" /etc
    rm -f /etc/resolv.conf /etc/hosts
    : >/etc/resolv.conf
    echo "127.0.0.1 localhost $name" >/etc/hosts
    mount --bind "$dir/opt" /opt
    mount --bind "$dir/var-lib" /var/lib
    mount --bind "$dir/var-log" /var/log
}

# kubelet rewrites these machine-wide settings unless they already read as it wants.
shield_sysctls() {
    local group setting file
    for group in vm kernel; do mount --bind -o ro "/proc/sys/$group" "/proc/sys/$group"; done
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        file=$dir/sysctl/$(basename "${setting%=*}")
        echo "${setting#*=}" >"$file"
        mount --bind "$file" "/proc/sys/${setting%=*}"
    done
}

case $action in
start)
    mkdir -p "$dir"/{etc,etc.work,opt,var-lib,var-log,sysctl}
    rm -f "$dir"/{ready,pid,cgroups}
    ip netns add "$netns"
    ip -n "$netns" link set lo up
    make_cgroups "$dir/cgroups" "$netns"
    setsid "$0" _outer "$name" </dev/null >"$dir/jail.log" 2>&1 &
    outer=$!
    for _ in {1..300}; do
        [[ ! -e $dir/ready ]] || break
        sleep 0.1
    done
    if ! pgrep -P "$outer" >"$dir/pid" || [[ ! -e $dir/ready ]]; then
        echo "error: jail $name did not start: $(<"$dir/jail.log")" >&2
        exit 1
    fi
    delegate_cgroups "$dir/cgroups"
    ;;
_outer)
    join_cgroups "$dir/cgroups"
    exec nsenter --net="/run/netns/$netns" \
        unshare --mount --pid --ipc --uts --cgroup --fork --kill-child --mount-proc "$0" _init "$name"
    ;;
_init)
    hostname "$name"
    mount_cgroups
    mount_folders
    shield_sysctls
    mount --make-rshared / # unshare made it private, so this shares it inside the jail only
    touch "$dir/ready"
    sleep "${TTL:-3600}" &
    wait $! # as PID 1, bash reaps orphans meanwhile
    ;;
alive) alive ;;
exec)
    alive || { echo "error: jail $name is not running" >&2 && exit 1; }
    join_cgroups "$dir/cgroups"
    exec nsenter -t "$(<"$dir/pid")" --mount --net --pid --ipc --uts --cgroup --wdns=/ "$@"
    ;;
stop)
    # A jail of this name under another STATE is somebody else's.
    [[ -f $dir/cgroups ]] || exit 0
    if alive; then kill -KILL "$(<"$dir/pid")"; fi
    remove_cgroups "$dir/cgroups"
    if [[ -e /run/netns/$netns ]]; then ip netns delete "$netns"; fi
    rm -rf "$dir"
    ;;
esac
