#!/usr/bin/env bash
# Usage: with_cluster.sh COMMAND...
#
# Runs COMMAND with KUBECONFIG at a throw-away Kubernetes node that holds Docker's sandyard-python image. The node has
# its own mount, network, process and cgroup namespaces, and COMMAND joins its network, which has no way out. The
# machine's Docker is only read from. Needs root.
set -euo pipefail

if [[ $(uname):$EUID != Linux:0 ]]; then
    echo "The test node needs root on Linux. To use a cluster of your own, add CONTEXT=name." >&2
    exit 1
fi
if ! docker version >/dev/null 2>&1; then
    echo "The test node takes its image from Docker, and no daemon answers. Start one, or add CONTEXT=name." >&2
    exit 1
fi

scripts=$(realpath "$(dirname "$0")")
tools=/var/cache/sandyard/kubernetes
"$scripts/ensure_tools.sh" ip openssl pgrep
"$scripts/kubernetes/install.sh" "$tools"
"$scripts/../images/build.sh" --missing python
export PATH=$PATH:$tools/conda/bin

cgroups=()
unshare_pid=

# One child in every hierarchy. Under cgroup v2, only the root can both hold processes and pass controllers down.
create_cgroups() {
    local mount type options own
    while read -r mount type options; do
        own=
        if [[ $type == cgroup ]]; then
            own=$(awk -F : -v options=",$options," '$2 && index(options, "," $2 ",") { print $3 }' /proc/self/cgroup)
        fi
        cgroups+=("$mount$own/${folder##*/}")
        mkdir "${cgroups[-1]}"
        if [[ ,$options, == *,cpuset,* ]]; then
            cp "$mount$own"/cpuset.{cpus,mems} "${cgroups[-1]}"
        fi
        if [[ ,$options, == *,cpu,* ]]; then
            # By default, all its processes together would get as much time as one of the host's.
            echo 8192 >"${cgroups[-1]}/cpu.shares"
        fi
    done <"$folder/hierarchies"
}

tear_down() {
    trap '' INT TERM HUP
    set +e
    if [[ $unshare_pid ]]; then
        # The kernel ends a namespace's processes with its first one, and unshare returns when all are gone.
        kill -KILL "$(pgrep --parent "$unshare_pid" || echo "$unshare_pid")" 2>/dev/null
        # Under cgroup v1, a frozen process cannot die.
        find "${cgroups[@]}" -name freezer.state -exec sh -c 'echo THAWED >"$1"' sh {} \;
        wait "$unshare_pid" 2>/dev/null
    fi
    ((${#cgroups[@]} == 0)) || find "${cgroups[@]}" -depth -type d -delete
    rm -rf --one-file-system "$folder"
}

folder=$(mktemp -d /var/tmp/sandyard-node.XXXXXX)
trap tear_down EXIT
trap 'exit 130' INT
trap 'exit 143' TERM HUP

echo "Starting a Kubernetes node in $folder"
mkdir "$folder/logs"
docker save --output "$folder/sandyard-python.tar" sandyard-python
findmnt --raw --noheadings --types cgroup,cgroup2 --output TARGET,FSTYPE,FS-OPTIONS |
    grep '^/sys/fs/cgroup' >"$folder/hierarchies"
create_cgroups

# In a session of its own, the node outlasts a Ctrl-C for as long as COMMAND needs it to clean up.
env -i -C "$folder" HOME="$folder" TOOLS="$tools" \
    PATH="$tools/conda/bin:$tools/debian/usr/bin:$tools/debian/usr/sbin:/usr/sbin:/usr/bin:/sbin:/bin" \
    setsid setpriv --pdeathsig KILL unshare --mount --net --pid --uts --ipc --kill-child --mount-proc \
    "$scripts/kubernetes/isolate.sh" "${cgroups[@]}" >"$folder/logs/node" 2>&1 &
unshare_pid=$!

until [[ -e $folder/ready ]]; do
    if ! kill -0 "$unshare_pid" 2>/dev/null; then
        unshare_pid=
        tail --lines 15 "$folder"/logs/* >&2
        echo "The node did not start. The ends of its logs are above." >&2
        exit 1
    fi
    sleep 0.5
done

KUBECONFIG=$folder/kubeconfig nsenter --target "$unshare_pid" --net "$@"
