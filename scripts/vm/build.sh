#!/usr/bin/env bash
# Build the disk of a Debian 13 virtual machine that has the engines and the tests' dependencies. This script needs root.
#
# Usage: build.sh amd64|arm64 FOLDER
#
# FOLDER gets `disk`, `vmlinuz` and `initrd.img`. The disk has no copy of Sandyard: run.sh supplies one at each boot.
set -euo pipefail

architecture=$1
folder=$(realpath -m "$2")
cd "$(dirname "$0")/../.."
[ "$(id -u)" = 0 ] || { echo "Building the virtual machine needs root." >&2; exit 1; }

packages=(systemd-sysv udev dbus-user-session libpam-systemd "linux-image-cloud-$architecture" tiny-initramfs kmod
    bubblewrap python3 python3-pip python3-venv ca-certificates git passwd procps sudo uidmap)
case $architecture in
    amd64)
        platform=x86_64-manylinux_2_40
        packages+=(docker.io docker-cli iptables apparmor apparmor-profiles rootlesskit slirp4netns iproute2
            podman catatonit runsc skopeo buildah crun)
        ;;
    arm64) platform=aarch64-manylinux_2_40 ;;
    *) echo "Unknown architecture '$architecture': choose amd64 or arm64." >&2; exit 2 ;;
esac

scripts/ensure_tools.sh mmdebstrap mke2fs
if [ "$architecture" != "$(dpkg --print-architecture)" ]; then
    # The packages' installation scripts run under QEMU's emulation of single programs.
    scripts/ensure_tools.sh emulation
    arch-test "$architecture" >/dev/null || update-binfmts --enable "qemu-${platform%%-*}"
fi

mkdir -p "$folder"
root=$folder/root
trap 'rm -rf --one-file-system "$root"' EXIT

echo "Making an $architecture machine from Debian 13's packages; this takes several minutes."
INITRD=No mmdebstrap --quiet --variant=apt --architectures="$architecture" --include="${packages[*]}" --dpkgopt=force-unsafe-io \
    --dpkgopt='path-exclude=/usr/share/locale/*' --dpkgopt='path-exclude=/usr/share/man/*' \
    trixie "$root"

kernel=$(ls "$root/lib/modules")
chroot "$root" mktirfs -o /boot/initrd.img -m no -M no --include-modules=virtio_pci,virtio_blk,ext4 "$kernel"
cp "$root/boot/initrd.img" "$folder/initrd.img"
cp "$root/boot/vmlinuz-$kernel" "$folder/vmlinuz"

chroot "$root" python3 -m venv --without-pip /opt/venv
site=opt/venv/lib/python3.13/site-packages
.venv/bin/uv pip install --quiet --target "$root/$site" --python-version 3.13 --python-platform "$platform" \
    --only-binary :all: --link-mode copy -c constraints.txt -r pyproject.toml --extra testing --extra server \
    --extra e2b hypothesis
echo /opt/sandyard >"$root/$site/sandyard.pth"
# Importing compiles the modules that the tests need, which would take the machine minutes at each boot.
chroot "$root" /opt/venv/bin/python -E -c \
    'import deepagents, docker, hypothesis, langchain_tests.integration_tests, pydantic_settings, pytest_asyncio, typer'
chroot "$root" /opt/venv/bin/python -E -c 'import e2b, fastapi, mcp.server, prometheus_client, uvicorn, websockets.server'

# `tester` logs in, and so has a systemd user manager. `service` never does, and so has no cgroup of its own.
for user in tester service; do
    chroot "$root" useradd --create-home --shell /bin/bash "$user"
done
echo 'tester ALL=(ALL) NOPASSWD: ALL' >"$root/etc/sudoers.d/tester"
echo sandyard-vm >"$root/etc/hostname"
echo '127.0.0.1 localhost sandyard-vm' >"$root/etc/hosts"
: >"$root/etc/resolv.conf"

cp scripts/vm/job.service "$root/etc/systemd/system/"
systemctl --quiet --root "$root" enable job.service
systemctl --quiet --root "$root" mask getty.target timers.target
if [ "$architecture" = amd64 ]; then
    # Each set-up starts only the engine that it tests.
    systemctl --quiet --root "$root" disable docker.service containerd.service podman{,-restart,-auto-update}.service
    # Debian's runsc refuses to start in a namespace without interfaces unless its own network is off too.
    mkdir -p "$root/etc/docker"
    echo '{"runtimes": {"runsc": {"path": "/usr/bin/runsc", "runtimeArgs": ["--network=none"]}}}' \
        >"$root/etc/docker/daemon.json"
fi

mke2fs -q -t ext4 -O ^has_journal -d "$root" "$folder/disk.partial" 16G >/dev/null
mv "$folder/disk.partial" "$folder/disk"
