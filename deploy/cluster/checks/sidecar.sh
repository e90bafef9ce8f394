# shellcheck shell=bash
# Does what docs/sidecar.md says: runs its `sh` blocks, and compares the output in its `console` blocks.
source deploy/cluster/lib.sh

start_with culvert
kubectl delete namespace sidecar --ignore-not-found >/dev/null
PATH=$STATE/images/culvert.rootfs/usr/local/bin:$PATH
export TMPDIR=$scratch
quote() { printf %s "$1" | sed 's/[][\\.|$^(){}?+*]/\\&/g'; }

block='' command='' compared=0
while IFS= read -r -u 3 line; do
    case $block/$line in
    /'```'*) block=${line#'```'} block=${block:-text} ;;
    */'```') block='' ;;
    sh/*\\) command+=${line%\\} ;;
    sh/*)
        eval "$command$line" >/dev/null || fail "$command$line"
        command=''
        ;;
    console/'$ '*) shown=${line#'$ '} ;;
    console/*)
        expect "$shown" "^$(quote "$line")\s*\$" eval "$shown"
        compared=$((compared + 1))
        ;;
    esac
done 3<docs/sidecar.md
((compared > 0)) || fail "the page shows no output"
