#!/usr/bin/env bash
# Usage: with_cluster.sh COMMAND...
#
# Run COMMAND with KUBECONFIG pointing to a throw-away Kubernetes node that has Docker's sandyard-python image, and a
# sandyard-server image of this checkout. The node has its own mount, network, process and cgroup namespaces. COMMAND joins
# its network, which has no outside access. Apart from those images, the machine's Docker is unchanged. This needs root.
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
"$scripts/../images/build.sh" server
export PATH=$PATH:$tools/conda/bin

cgroups=()
unshare_pid=

# Create a cgroup in every hierarchy. In v2, only the root can both hold processes and enable controllers for children.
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
            # With the default weight, the whole node would get only as much CPU time as one host process.
            echo 8192 >"${cgroups[-1]}/cpu.shares"
        fi
    done <"$folder/hierarchies"
}

tear_down() {
    trap '' INT TERM HUP
    set +e
    if [[ $unshare_pid ]]; then
        # Killing a namespace's first process kills all the others, and unshare returns when they are gone.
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
for image in sandyard-python sandyard-server; do
    docker save --output "$folder/$image.tar" "$image"
done
findmnt --raw --noheadings --types cgroup,cgroup2 --output TARGET,FSTYPE,FS-OPTIONS |
    grep '^/sys/fs/cgroup' >"$folder/hierarchies"
create_cgroups

# Start the node in its own session, so that it survives Ctrl-C while COMMAND cleans up.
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
