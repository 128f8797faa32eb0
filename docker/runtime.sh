#!/bin/sh
# All that the running image needs beside /opt/venv.
set -eu
apt-get update
apt-get install -y --no-install-recommends ca-certificates libgomp1 libstdc++6 python3
rm -rf /var/lib/apt/lists/* "$0"
useradd --uid 10001 --user-group --home-dir /data --no-create-home toolcall
install -d -o toolcall -g toolcall /data

cat > /usr/local/bin/toolcall-proxy-health <<'END'
#!/usr/bin/python3
import http.client
import os

server = http.client.HTTPConnection("127.0.0.1", int(os.environ["TOOLCALL_PROXY_PORT"]), timeout=8)
server.request("GET", "/health")
raise SystemExit(server.getresponse().status != 200)
END
chmod +x /usr/local/bin/toolcall-proxy-health
