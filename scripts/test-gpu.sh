#!/bin/bash
# Checks the engine on a device, then measures it. The arguments are those of `bench speed`.
set -euo pipefail
cd "$(dirname "$0")/.."

.venv/bin/python - <<'END'
import sys

from proxy.core.errors import ModelError

try:
    from proxy.drivers.llama.binding import find_gpus
except ModelError as error:
    sys.exit(f"error: {error}")
if not (gpus := find_gpus()):
    sys.exit("error: llama.cpp finds no GPU; see docs/deploy.md, or pass STAND_IN=1 for a stand-in")
print("Devices:", ", ".join(gpu.name for gpu in gpus))
END

.venv/bin/pytest -m gpu tests/gpu
if [ $# = 1 ]; then
    set -- "$1" --repeats 3 --only plain --only streams --only calls --only sampling
fi
.venv/bin/toolcall-proxy bench speed "$@"
