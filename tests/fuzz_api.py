"""schemathesis against the server on generated weights, looking for any 500: `make fuzz`."""

import subprocess
import sys
import tempfile
from pathlib import Path

from proxy.support.child import serving
from tests.tiny import write_model

with tempfile.TemporaryDirectory() as folder:
    model = write_model(Path(folder, "tiny.gguf"))
    with serving(
        model, "--ctx-size", 1024, "--max-tokens", 8, "--threads", 1, "--cache-disk", 0
    ) as server:
        program = Path(sys.executable).with_name("schemathesis")
        options = [
            "--checks",
            "not_a_server_error",
            "--seed",
            "1",
            "--suppress-health-check",
            "all",
            *sys.argv[1:],
        ]
        status = subprocess.call(
            [program, "run", f"{server.url}/openapi.json", *options], cwd=folder
        )
        print(server.log.read_text().partition("Traceback")[2][:4000])
sys.exit(status)
