#!/usr/bin/env bash
# Install llama.cpp from conda-forge, and download a small model and convert it to llama.cpp's format.
# Whatever is already in FOLDER is kept.
#
# Usage: prepare.sh FOLDER
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1"
cache=$(cd "$1" && pwd) uv=$here/../../.venv/bin/uv
model=HuggingFaceTB/SmolLM2-360M-Instruct

if [[ ! -x $cache/llama.cpp/bin/llama-server ]]; then
    command -v micromamba >/dev/null || { echo "This needs micromamba on PATH, to install llama.cpp." >&2; exit 1; }
    echo "Installing llama.cpp in $cache."
    micromamba create --yes --quiet --root-prefix "$cache/micromamba" --prefix "$cache/llama.cpp" \
        --override-channels --channel conda-forge 'llama.cpp=*=cpu*'
fi
if [[ ! $cache/model.gguf -nt $here/convert.py ]]; then
    echo "Downloading $model (724 MB) to $cache, and converting it."
    "$uv" venv --quiet --allow-existing --python "$here/../../.venv/bin/python" "$cache/venv"
    "$uv" pip install --quiet --python "$cache/venv" gguf huggingface-hub ml-dtypes safetensors
    HF_HOME=$cache/huggingface "$cache/venv/bin/python" "$here/convert.py" "$model" "$cache/model.gguf.part"
    mv "$cache/model.gguf.part" "$cache/model.gguf"
fi
