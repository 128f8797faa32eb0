"""Runs inside the image: it has libmtmd and no compiler, serves a call, is healthy and stops cleanly."""

import os
import shutil
import subprocess
import time

from proxy.bench.speed.workloads import short_calls
from proxy.drivers.llama.binding import require_mtmd
from proxy.support.client import Client


def healthy() -> bool:
    return subprocess.run(["toolcall-proxy-health"], capture_output=True).returncode == 0


assert os.getuid() != 0, "the image runs as root"
assert not any(map(shutil.which, ["cc", "gcc", "g++", "nvcc"])), "the image holds a compiler"
require_mtmd()
os.environ["TOOLCALL_PROXY_PORT"] = "18080"
assert not healthy(), "healthy before the model was loaded"
server = subprocess.Popen(["toolcall-proxy", "serve", "/model.gguf", "--api-key", "check"])
try:
    while not healthy():
        assert server.poll() is None, "the server stopped"
        time.sleep(0.5)
    answer = Client(None, "check").ask(short_calls()[0] | {"tool_choice": "required"})
    assert answer.calls[0]["function"]["name"] == "get_weather", answer
finally:
    server.terminate()
assert server.wait(30) == 0, "the server did not stop cleanly"
print("The image works:", answer.calls[0]["function"])
