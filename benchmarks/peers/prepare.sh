#!/usr/bin/env bash
# Install the peers in an environment of their own, and build SWE-ReX's image. Whatever is up to date is left alone.
set -euo pipefail

peers=$(dirname "$0")
installed=$peers/.venv/.installed

pip() {
    "$peers/.venv/bin/python" -m pip "$@" --quiet --disable-pip-version-check --constraint "$peers/constraints.txt"
}

if ! cmp --silent "$peers/constraints.txt" "$installed"; then
    "$peers/../../scripts/create_venv.sh" "$peers/.venv"
    # SWE-ReX's client imports aiohttp without requiring it.
    pip install swe-rex aiohttp 'llm-sandbox[docker]'
    cp "$peers/constraints.txt" "$installed"
fi

# This also fails if the base is missing, which a build would look for in a registry.
version=$(docker run --rm --pull never --network none sandyard-python \
    python -c 'import platform; print(platform.python_version())')
wheels=$peers/.venv/wheels-$version
if ! cmp --silent "$peers/constraints.txt" "$wheels/constraints.txt"; then
    rm -rf "$wheels"
    pip download --only-binary :all: --python-version "$version" --dest "$wheels" swe-rex
    cp "$peers/constraints.txt" "$wheels"
fi
docker build --quiet --force-rm --network none --tag sandyard-bench-swerex --file "$peers/Dockerfile" "$wheels" >/dev/null
