#!/usr/bin/env bash
# Usage: isolate.sh CGROUP...
#
# The first process of the node's namespaces, started in the node's folder by with_cluster.sh. Replaces everything of
# the host's that Kubernetes would write to, then becomes boot.sh.
set -euo pipefail

(($$ == 1)) || { echo "This would change the host. Run scripts/with_cluster.sh instead." >&2; exit 1; }

# A cgroup namespace is rooted where its creator is, so join first and start again.
if (($#)); then
    for cgroup in "$@"; do
        echo $$ >"$cgroup/cgroup.procs"
    done
    exec unshare --cgroup "$0"
fi

umount --recursive /sys
mount -t sysfs -o ro sysfs /sys
mount -t tmpfs tmpfs /sys/fs/cgroup
while read -r target type options; do
    mkdir -p "$target"
    mount -t "$type" -o "$options" "$type" "$target"
done <hierarchies
if [[ -e /sys/fs/cgroup/cgroup.controllers ]]; then
    # Under cgroup v2, the namespace's root must be empty to pass controllers down.
    mkdir /sys/fs/cgroup/node
    echo $$ >/sys/fs/cgroup/node/cgroup.procs
fi

mount -t tmpfs tmpfs /run
for path in /var/lib /var/log; do
    mkdir -p "private$path"
    mount --bind "private$path" "$path"
done
for path in /etc /opt /usr; do
    mount --rbind -o ro "$path" "$path"
done

# Of the kernel's settings, only the network's belong to the namespace.
mount --bind /proc/sys/net /proc/sys/net
mount --rbind /proc/sys /proc/sys
mount -o remount,bind,ro /proc/sys
# The kubelet insists on these values, so it is shown plain files that hold them.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    name=${setting%=*}
    echo "${setting#*=}" >"private/${name##*/}"
    mount --bind "private/${name##*/}" "/proc/sys/$name"
done

# unshare has cut every tie to the host's mounts, so this shares them with the pods alone.
mount --make-rshared /
hostname sandyard-node

exec "$(dirname "$0")/boot.sh"
