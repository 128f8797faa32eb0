#!/bin/bash
# Checks reused state on a tiny model of each architecture, which llama.cpp's own tests generate.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$PWD/.venv/bin/python
version=$("$python" -c 'from importlib.metadata import version; print(version("llama-cpp-python"))')
folder=$PWD/.models/architectures-$version

if [ ! -d "$folder" ]; then
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    echo "Building llama.cpp's generator of models, which takes a few minutes and is done once."
    source=$("$python" -m scripts.llama_source)
    "$python" -m pip -q --disable-pip-version-check install --target "$work/tools" cmake
    cmake=$work/tools/cmake/data/bin/cmake
    # It only writes files, so it needs no optimisation.
    "$cmake" -S "$source" -B "$work/build" -DCMAKE_BUILD_TYPE=None \
        -DLLAMA_BUILD_TOOLS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_SERVER=OFF \
        -DLLAMA_BUILD_APP=OFF -DLLAMA_OPENSSL=OFF >/dev/null
    "$cmake" --build "$work/build" --target test-llama-archs -j "$(getconf _NPROCESSORS_ONLN)" >/dev/null
    mkdir -p "$work/models" .models
    "$work/build/bin/test-llama-archs" --out "$work/models" --seed 1 >/dev/null
    mv "$work/models" "$folder"
fi

ARCHITECTURES_DIR=$folder .venv/bin/pytest -m architectures tests/drivers/llama/test_architectures.py
