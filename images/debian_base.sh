#!/usr/bin/env bash
# Make a base image from Debian's packages, with no registry and no network inside any container.
#
# Usage: debian_base.sh TAG python|data|server|busybox|postgres|software
set -euo pipefail

tag=$1
suite=${DEBIAN_SUITE:-bookworm}
python=python3,python3-pip,python3-venv,python-is-python3,procps,ca-certificates,git,libstdc++6,passwd

# Print a hook that marks these packages as installed, so that apt fetches neither them nor their dependencies.
leave_out() {
    local stanza='Package: %s\nStatus: install ok installed\nVersion: 99:0\nArchitecture: all\nMulti-Arch: foreign\n'
    stanza+='Maintainer: none\nDescription: left out\n\n'
    echo "--setup-hook=mkdir -p \"\$1/var/lib/dpkg\" && printf '$stanza' $* >\"\$1/var/lib/dpkg/status\""
}

# `apt` brings apt, bash, coreutils and util-linux; `extract` unpacks the named packages and nothing else.
case $2 in
    python) contents=(--variant=apt --include="$python") ;;
    data) contents=(--variant=apt --include="$python,fonts-wqy-microhei") ;;
    server) contents=(--variant=apt --include="$python,bubblewrap") ;;
    busybox) contents=(--variant=extract --include=busybox-static) ;;
    postgres)
        # The query compiler, Perl and the locales make up most of the size, and the server runs without them.
        contents=(--variant=extract --include=postgresql,dash,coreutils
            "$(leave_out libllvm14 locales debconf ssl-cert postgresql-common postgresql-client-common)")
        ;;
    software)
        packages=$(sed 's/#.*//' "$(dirname "$0")/test-software/packages.txt" | xargs)
        # The tests draw no windows and make no reports or bundles, so they need none of these dependencies.
        contents=(--variant=apt --include="$python,$packages" --dpkgopt=force-unsafe-io
            "$(leave_out libgl1 libgl1-mesa-dri adwaita-icon-theme dconf-gsettings-backend libgtk-3-0 xdg-utils x11-utils \
                libfop-java libbatik-java libnode-dev node-babel7 node-lodash-packages webpack)")
        for unused in 'lib/chromium/libVkLayer*' 'lib/jvm/*/jmods/*' 'lib/go-*/pkg/*/cmd/*' \
            'share/go-*/'{api,test,src/cmd,'*/testdata'}'/*'; do
            contents+=("--dpkgopt=path-exclude=/usr/$unused")
        done
        ;;
    *) echo "Unknown base '$2': choose python, data, server, busybox, postgres or software." >&2; exit 2 ;;
esac

if ! "$(dirname "$0")/../scripts/ensure_tools.sh" mmdebstrap; then
    echo "Without mmdebstrap, take the base from a registry: add BASE=python:3.12-slim to the make command." >&2
    exit 1
fi

# Write to a file, because with a pipe Docker would import the output of a bootstrap that failed half-way.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

echo "Making $tag from Debian $suite's packages; this takes a minute or more."
mmdebstrap --quiet "${contents[@]}" \
    --dpkgopt='path-exclude=/usr/share/doc/*' \
    --dpkgopt='path-include=/usr/share/doc/*/copyright' \
    --dpkgopt='path-exclude=/usr/share/info/*' \
    --dpkgopt='path-exclude=/usr/share/locale/*' \
    --dpkgopt='path-exclude=/usr/share/man/*' \
    "$suite" "$scratch/rootfs.tar"

docker import \
    --change 'ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin' \
    "$scratch/rootfs.tar" "$tag"
