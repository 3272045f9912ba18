#!/usr/bin/env bash
# Usage: install.sh FOLDER
#
# Puts the programs of a Kubernetes node in FOLDER, unless they are there. Debian's packages are unpacked, not installed:
# installing containerd could replace or restart the one that Docker is running on.
set -euo pipefail

tools=$1
version=1.34.3

fail() {
    echo "$1 Or use a cluster of your own: make sandbox-test PROVIDER=kubernetes CONTEXT=name" >&2
    exit 1
}

mkdir -p "$tools"
exec 9>"$tools/lock"
flock 9

if [[ ! -e $tools/conda/installed-$version ]]; then
    command -v micromamba >/dev/null ||
        fail "The test node takes Kubernetes from conda-forge, which needs micromamba. Put micromamba on PATH."
    echo "Installing Kubernetes $version and etcd from conda-forge in $tools"
    micromamba create --yes --quiet --prefix "$tools/conda" --override-channels --channel conda-forge \
        "kubernetes-server=$version" "kubernetes-client=$version" etcd
    touch "$tools/conda/installed-$version"
fi

if [[ ! -e $tools/debian/unpacked ]]; then
    command -v apt-get >/dev/null || fail "The test node is made of Debian's packages. Run it on Debian or Ubuntu."
    packages=(containerd runc containernetworking-plugins catatonit)
    echo "Unpacking in $tools: ${packages[*]}"
    mkdir -p "$tools/debian"
    cd "$tools/debian"
    apt-get update -qq || echo "Some apt sources could not be read; going on with the rest." >&2
    apt-get download -qq -o APT::Sandbox::User=root "${packages[@]}"
    for package in *.deb; do
        dpkg-deb --extract "$package" .
        rm "$package"
    done
    touch unpacked
fi
