#!/usr/bin/env bash
# Run a command in an environment that has the adapters' frameworks. Harbor needs Python 3.12, which comes from conda-forge.
#
# Usage: with_frameworks.sh COMMAND [ARGUMENT...]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
cache=$root/.frameworks_cache uv=$root/.venv/bin/uv constraints=$root/tests/adapters/constraints.txt

if [[ ! -x $cache/python/bin/python3 ]]; then
    command -v micromamba >/dev/null || { echo "This needs micromamba on PATH, to install Python 3.12." >&2; exit 1; }
    micromamba create --yes --quiet --prefix "$cache/python" --override-channels --channel conda-forge python=3.12 >&2
fi
if [[ ! $cache/installed -nt $root/pyproject.toml || ! $cache/installed -nt $constraints ]]; then
    "$uv" venv --quiet --allow-existing --python "$cache/python/bin/python3" "$cache/venv"
    "$uv" pip install --quiet --python "$cache/venv" --constraints "$constraints" \
        --editable "$root[harbor,inspect,pydantic-ai,server,testing]" \
        hypothesis mypy openai-agents pydantic-ai-harness pytest-xdist 'smolagents[e2b]' types-docker
    touch "$cache/installed"
fi
unset PYTHONDONTWRITEBYTECODE
PATH=$cache/venv/bin:$PATH exec "$@"
