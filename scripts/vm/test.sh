#!/usr/bin/env bash
# Test each SETUP in a virtual machine of its own, and print its counts. With no SETUP, test all of them.
#
# Usage: test.sh FOLDER [SETUP...]
#
# FOLDER keeps each set-up's log, and the machines' disks, which are built again when their inputs change.
set -euo pipefail

# The slowest come first, so that all cores stay busy until the end.
all=(gvisor rootless-podman rootless-docker docker local-arm64 local-image local-root local-user local-no-cgroup systemd-unit
    restricted)

folder=$(realpath -m "$1")
shift
cd "$(dirname "$0")/../.."
(($#)) || set -- "${all[@]}"
for name; do
    [[ " ${all[*]} " == *" $name "* ]] || { echo "Unknown set-up '$name': choose from ${all[*]}." >&2; exit 2; }
done

build_if_outdated() {
    local input
    for input in scripts/vm/{build.sh,job.service} constraints.txt; do
        [[ $folder/$1/disk -nt $input ]] || { scripts/vm/build.sh "$1" "$folder/$1"; return; }
    done
}

test_one() {
    local name=$1 architecture=amd64 code=0
    [[ $name != *-arm64 ]] || architecture=arm64
    { flock 9 && build_if_outdated "$architecture"; } 9>"$folder/$architecture.lock" || return 1
    scripts/vm/run.sh "$architecture" "$folder/$architecture" scripts/vm/set_up.sh "$name" --verbose --tb=short \
        </dev/null >"$folder/$name.log" 2>&1 || code=1
    printf '%-16s %s\n' "$name" "$(grep -Eo '[0-9]+ (passed|failed|error).* in [0-9.]+s' "$folder/$name.log")"
    ((code == 0)) || echo "$name failed: see $folder/$name.log" >&2
    return "$code"
}

# Install everything now, since two package installations at once would fight over one lock.
scripts/ensure_tools.sh mmdebstrap mke2fs emulation qemu-system-x86_64 qemu-system-aarch64
mkdir -p "$folder"
export folder
export -f build_if_outdated test_one
# A machine is idle while its tests wait for a timeout, so there is one more machine than there are cores.
printf '%s\n' "$@" | xargs --max-procs "$(($(nproc) + 1))" -I {} bash -c 'test_one {}'
