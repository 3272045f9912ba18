#!/usr/bin/env bash
# Install LangGraph's server for the tests of async sub-agents. It has an environment of its own, because it needs older
# versions of some packages than constraints.txt has. Every other package keeps its version from that file.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
cache=$root/.langgraph_cache uv=$root/.venv/bin/uv pins=$root/tests/agent/langgraph_server_pins.txt

if [[ ! $cache/installed -nt $root/pyproject.toml || ! $cache/installed -nt $root/constraints.txt || ! $cache/installed -nt $pins ]]; then
    "$uv" venv --quiet --allow-existing --python "$root/.venv/bin/python" "$cache/venv"
    awk -F == '!seen[$1]; NR == FNR { seen[$1] = 1 }' "$pins" "$root/constraints.txt" >"$cache/constraints.txt"
    "$uv" pip install --quiet --compile-bytecode --python "$cache/venv" --constraints "$cache/constraints.txt" \
        --editable "$root" 'langgraph-cli[inmem]'
    touch "$cache/installed"
fi
