# shellcheck shell=bash
# A jail's cgroups, under v1 or v2. They lie below the caller's own, so that the caller's limits still apply.
# The functions take LIST, a file that names the jail's cgroup in each hierarchy.

cgroup_root=/sys/fs/cgroup
# What kubelet and runc need under v2.
controllers=(cpu cpuset memory pids)
# Under v2, only the machine's root cgroup may both hold processes and pass controllers to its children.
# Any other keeps its processes in a child of this name.
leaf=kc-leaf

is_v2() { [[ -e $cgroup_root/cgroup.controllers ]]; }

# make_cgroups LIST NAME
make_cgroups() {
    : >"$1"
    if is_v2; then make_v2_cgroup "$@"; else make_v1_cgroups "$@"; fi
}

make_v1_cgroups() {
    local controller path cgroup file
    while IFS=: read -r _ controller path; do
        controller=${controller#name=}
        cgroup=$cgroup_root/${controller:-unified}${path%/}/$2
        mkdir "$cgroup"
        echo "$cgroup" >>"$1"
        if [[ $controller == cpuset ]]; then
            for file in cpus mems; do cat "$cgroup/../cpuset.$file" >"$cgroup/cpuset.$file"; done
        fi
    done </proc/self/cgroup
}

# Goes down the caller's path to the first cgroup with processes. No limit can be in force below that one.
make_v2_cgroup() {
    local parent=$cgroup_root step steps
    IFS=/ read -ra steps < <(sed -n 's|^0::/||p' /proc/self/cgroup)
    for step in "${steps[@]}"; do
        if [[ -d $parent/$leaf ]] || needs_leaf "$parent"; then break; fi
        delegate "$parent"
        parent+=/$step
    done
    mkdir "$parent/$2"
    echo "$parent/$2" >>"$1"
    delegate "$parent"
}

# The machine's root has no type. A container's root has one.
needs_leaf() { [[ -e $1/cgroup.type && -n $(<"$1/cgroup.procs") ]]; }

# move_processes FROM TO: one that has ended meanwhile is passed over.
move_processes() {
    local pid pids
    mapfile -t pids <"$1/cgroup.procs"
    for pid in "${pids[@]}"; do echo "$pid" 2>/dev/null >"$2/cgroup.procs" || true; done
}

# delegate CGROUP: passes the controllers on to its children.
delegate() {
    local controller
    for controller in "${controllers[@]}"; do
        grep -qw "$controller" "$1/cgroup.controllers" ||
            { echo "error: the nodes need the $controller controller, and $1 is not given it" >&2 && exit 1; }
    done
    # A process that forks while the others are moved leaves its child behind.
    for _ in {1..20}; do
        if needs_leaf "$1"; then
            mkdir -p "$1/$leaf"
            move_processes "$1" "$1/$leaf"
        fi
        if echo "${controllers[*]/#/+}" 2>/dev/null >"$1/cgroup.subtree_control"; then return; fi
    done
    echo "error: cannot enable the controllers ${controllers[*]} in $1/cgroup.subtree_control" >&2
    exit 1
}

# undelegate CGROUP: moves its processes back once it has no jail left. systemd may be removing it meanwhile.
undelegate() {
    local child
    for child in "$1"/kc-*; do [[ $child == "$1/$leaf" ]] || return 0; done
    for _ in {1..20}; do
        [[ -d $1/$leaf ]] || return 0
        { echo "${controllers[*]/#/-}" >"$1/cgroup.subtree_control" && move_processes "$1/$leaf" "$1" &&
            rmdir "$1/$leaf"; } 2>/dev/null || sleep 0.1
    done
    echo "warning: cannot remove $1/$leaf" >&2
}

# For a jail that has started. Its first process had to be in the cgroup itself, to make that the namespace's root.
delegate_cgroups() { if is_v2; then delegate "$(<"$1")"; fi; }

join_cgroups() {
    local cgroup
    while read -r cgroup; do
        [[ ! -d $cgroup/$leaf ]] || cgroup+=/$leaf
        echo $$ >"$cgroup/cgroup.procs"
    done <"$1"
}

remove_cgroups() {
    local cgroup
    while read -r cgroup; do
        for _ in {1..100}; do
            [[ -d $cgroup ]] || break
            find "$cgroup" -depth -type d -exec rmdir {} + 2>/dev/null || sleep 0.1
        done
        [[ ! -d $cgroup ]] || echo "warning: cannot remove $cgroup" >&2
        if is_v2; then undelegate "${cgroup%/*}"; fi
    done <"$1"
}

# Inside the jail. A new sysfs shows its interfaces, and hides the machine's cgroups.
mount_cgroups() {
    local controller point
    if is_v2; then
        mount -t sysfs sysfs /sys
        mount -t cgroup2 cgroup2 "$cgroup_root"
        return
    fi
    mount -t sysfs sysfs /sys
    mount -t tmpfs tmpfs "$cgroup_root"
    while IFS=: read -r _ controller _; do
        point=${controller#name=}
        point=$cgroup_root/${point:-unified}
        mkdir "$point"
        case $controller in
        "") mount -t cgroup2 cgroup2 "$point" ;;
        name=*) mount -t cgroup -o "none,$controller" cgroup "$point" ;;
        *) mount -t cgroup -o "$controller" cgroup "$point" ;;
        esac
    done </proc/self/cgroup
}
