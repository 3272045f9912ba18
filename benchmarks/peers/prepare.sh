#!/usr/bin/env bash
# Install the other sandbox libraries in their own environment, and build SWE-ReX's image. Skip what is up to date.
set -euo pipefail

peers=$(dirname "$0")
installed=$peers/.venv/.installed

pip() {
    "$peers/.venv/bin/python" -m pip "$@" --quiet --disable-pip-version-check --constraint "$peers/constraints.txt"
}

if ! cmp --silent "$peers/constraints.txt" "$installed"; then
    "$peers/../../scripts/create_venv.sh" "$peers/.venv"
    # SWE-ReX's client imports aiohttp without declaring it as a dependency.
    pip install swe-rex aiohttp 'llm-sandbox[docker]'
    pip install --only-binary :all: sandlock
    cp "$peers/constraints.txt" "$installed"
fi

# This also fails if the base image is missing, before a build could try to pull it from a registry.
version=$(docker run --rm --pull never --network none sandyard-python \
    python -c 'import platform; print(platform.python_version())')
wheels=$peers/.venv/wheels-$version
if ! cmp --silent "$peers/constraints.txt" "$wheels/constraints.txt"; then
    rm -rf "$wheels"
    pip download --only-binary :all: --python-version "$version" --dest "$wheels" swe-rex
    cp "$peers/constraints.txt" "$wheels"
fi
docker build --quiet --force-rm --network none --tag sandyard-bench-swerex --file "$peers/Dockerfile" "$wheels" >/dev/null
