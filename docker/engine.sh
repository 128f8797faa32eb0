#!/bin/sh
# Makes /opt/venv with llama.cpp in it. The argument holds more CMake flags.
set -eu
apt-get update
apt-get install -y --no-install-recommends ca-certificates g++ make python3-dev python3-venv
python3 -m venv /opt/venv

# A native build would use every instruction of the building machine, and crash on older CPUs.
flags="-DGGML_NATIVE=OFF -DCMAKE_PROJECT_llama.cpp_INCLUDE=/src/trim-llama.cmake"
if [ "$(uname -m)" = x86_64 ]; then
    flags="$flags -DGGML_SSE42=ON -DGGML_AVX=ON -DGGML_AVX2=ON -DGGML_FMA=ON -DGGML_F16C=ON -DGGML_BMI2=ON"
fi
CMAKE_ARGS="$flags $1" /opt/venv/bin/pip install --no-cache-dir -c /src/constraints.txt llama-cpp-python

# Without libmtmd the server would still start, and quietly serve only text.
ls /opt/venv/lib/python3*/site-packages/llama_cpp/lib/libmtmd.so
