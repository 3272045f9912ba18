#!/usr/bin/env bash
# Build sandyard-NAME from images/NAME, for each NAME in order. `server` is built from deploy/Dockerfile and this checkout.
#
# Usage: [BASE=IMAGE] build.sh [--missing] NAME...
#
# No image registry is contacted unless BASE is set. With --missing, images that already exist are not rebuilt.
set -euo pipefail

images=$(dirname "$0")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

exists() {
    docker image inspect "$1" >/dev/null 2>&1
}

# Download wheels for an image's Python with the host's pip, which knows the user's index.
download_wheels() {
    local base=$1 folder=$2 version machine
    shift 2
    read -r version machine < <(docker run --rm --network none "$base" \
        python3 -c 'import platform; print(platform.python_version(), platform.machine())')
    python3 -m pip download --quiet --disable-pip-version-check --dest "$folder" --only-binary :all: \
        --python-version "$version" --platform "manylinux_2_28_$machine" --platform "manylinux2014_$machine" "$@"
}

build_on() {
    local name=$1 base=$2
    local context=$images/$name
    shift 2
    echo "Building sandyard-$name on $base."
    case $name in
        data)
            context=$scratch/data
            mkdir "$context" && cp "$images/data/Dockerfile" "$context"
            download_wheels "$base" "$context/wheels" pandas matplotlib
            ;;
        server)
            context=$scratch/server
            mkdir "$context" && cp "$images/../deploy/Dockerfile" "$context"
            python3 -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir "$context" "$images/.."
            if [[ -z ${BASE:-} ]]; then
                download_wheels "$base" "$context" "$(echo "$context"/sandyard-*.whl)[kubernetes,server]"
                set -- "$@" --build-arg PIP_NO_INDEX=1
            fi
            ;;
    esac
    docker build --quiet --force-rm --build-arg "BASE=$base" --tag "sandyard-$name" "$@" "$context"
}

build_on_outside_base() {
    local name=$1 debian_contents=$2 registry_base=$3
    if [[ -n ${BASE:-} ]]; then
        build_on "$name" "$registry_base"
    else
        "$images/debian_base.sh" "sandyard-base-$debian_contents" "$debian_contents"
        build_on "$name" "sandyard-base-$debian_contents" --network none
    fi
}

build() {
    case $1 in
        python | data | server) build_on_outside_base "$1" "$1" "${BASE:-}" ;;
        test-busybox) build_on_outside_base "$1" busybox busybox:musl ;;
        test-postgres) build_on_outside_base "$1" postgres postgres:15 ;;
        test-software) BASE='' build_on_outside_base "$1" software '' ;;
        *)
            # Build the base first. Docker would otherwise pull it from a registry, where anyone could own that name.
            exists sandyard-python || build python
            build_on "$1" sandyard-python --network none
            ;;
    esac
}

only_missing=false
if [[ ${1:-} == --missing ]]; then
    only_missing=true
    shift
fi

if ! docker version >/dev/null 2>&1; then
    echo "Building images needs Docker, and no daemon answers. 'docker version' says why." >&2
    exit 1
fi

for name in "$@"; do
    if ! { $only_missing && exists "sandyard-$name"; }; then
        build "$name"
    fi
done
