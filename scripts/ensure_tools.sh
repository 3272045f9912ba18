#!/usr/bin/env bash
# Install the system packages for each NEED that this machine lacks. The script prints a notice before using sudo.
#
# Usage: ensure_tools.sh NEED...
#
#   bubblewrap       isolates local sandboxes
#   python           the system's python3 with venv, which is the Python inside local sandboxes
#   skopeo           fetches the images that local sandboxes run
#   buildah, crun    build Dockerfiles for local sandboxes
#   newuidmap        gives a plain user's sandboxes more than one user
#   docker-registry  serves the tests' images
#   node, javac      are the tests' clients of the network proxy, and with gcc and g++ they build graded tasks
#   chromium         opens the server's page in the tests
#   compose          starts the tests' PostgreSQL
#   mmdebstrap       makes base images from Debian's packages
#   qemu-system-*    boots the tests' virtual machines, whose disks mke2fs makes
#   emulation        runs programs of another architecture
#
# The exit code is 0 only if every need is met. If all are already met, the script prints and changes nothing.
set -euo pipefail

is_met() {
    case $1 in
        bubblewrap) command -v bwrap ;;
        compose) command -v docker-compose || docker compose version ;;
        emulation) command -v arch-test && command -v update-binfmts && [ -e /usr/bin/qemu-aarch64-static ] ;;
        python) /usr/bin/python3 -c 'import ensurepip, venv' ;;
        *) command -v "$1" ;;
    esac >/dev/null 2>&1
}

packages_for() {
    case $manager:$1 in
        apt-get:python) echo python3 python3-venv ;;
        dnf:python) echo python3 python3-pip ;;
        # Ubuntu lacks Debian's signing keys, and bootstrapping without root needs newuidmap.
        apt-get:mmdebstrap) echo mmdebstrap debian-archive-keyring uidmap ;;
        apt-get:newuidmap) echo uidmap ;;
        dnf:newuidmap) echo shadow-utils ;;
        dnf:docker-registry) echo docker-distribution ;;
        apt-get:javac) echo default-jdk-headless ;;
        dnf:javac) echo java-latest-openjdk-devel ;;
        dnf:g++) echo gcc-c++ ;;
        *:node) echo nodejs ;;
        apt-get:emulation) echo arch-test binfmt-support qemu-user-static ;;
        apt-get:qemu-system-x86_64) echo qemu-system-x86 ;;
        apt-get:qemu-system-aarch64) echo qemu-system-arm ;;
        *:mke2fs) echo e2fsprogs ;;
        apt-get:ip) echo iproute2 ;;
        apt-get:pgrep) echo procps ;;
        *:compose) echo docker-compose ;;
        *) echo "$1" ;;
    esac
}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

install_packages() {
    case $manager in
        apt-get)
            # One broken third-party source makes the update fail, even though the lists that we need were fetched.
            as_root apt-get update -qq || echo "Some apt sources could not be read; going on with the rest." >&2
            as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@"
            ;;
        dnf) as_root dnf install -y "$@" ;;
        pacman) as_root pacman -S --needed --noconfirm "$@" ;;
    esac
}

fail() {
    echo "$1" >&2
    exit 1
}

unmet=()
for need in "$@"; do
    is_met "$need" || unmet+=("$need")
done
((${#unmet[@]})) || exit 0

manager=
for candidate in apt-get dnf pacman; do
    if command -v "$candidate" >/dev/null; then
        manager=$candidate
        break
    fi
done
[[ -n $manager ]] || fail "This machine lacks ${unmet[*]}, and has no apt-get, dnf or pacman to install with."

packages=()
for need in "${unmet[@]}"; do
    read -ra names <<<"$(packages_for "$need")"
    packages+=("${names[@]}")
done

echo "Installing with $manager: ${packages[*]}"
if ((EUID != 0)); then
    command -v sudo >/dev/null || fail "That needs root, and there is no sudo here. Install them as root, then try again."
    echo "That needs root, so sudo may now ask for your password."
fi
install_packages "${packages[@]}" || fail "Could not install: ${packages[*]}"

for need in "${unmet[@]}"; do
    is_met "$need" || fail "$need is still missing after the installation."
done
