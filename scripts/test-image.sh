#!/bin/bash
# Builds the CPU image with buildah, without a daemon or a registry, and gets a tool call from it.
# Needs root, buildah and debootstrap.
set -euo pipefail
cd "$(dirname "$0")/.."
export BUILDAH_ISOLATION=chroot STORAGE_DRIVER=vfs
work=$(mktemp -d)
container=""
trap '[ -z "$container" ] || buildah rm "$container" >/dev/null; rm -rf "$work"' EXIT

if ! buildah inspect --type image toolcall-proxy-base >/dev/null 2>&1; then
    debootstrap --variant=minbase --include=ca-certificates bookworm "$work/root" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"}
    # The image fetches packages as this machine does.
    .venv/bin/pip config list | sed -nE "s/^(global|:env:)\.(index-url|trusted-host)='(.*)'/\2 = \3/p" |
        sort -u -k1,1 | sed '1i [global]\ncert = /etc/ssl/certs/ca-certificates.crt' > "$work/root/etc/pip.conf"
    cp -rT /usr/local/share/ca-certificates "$work/root/usr/local/share/ca-certificates"
    chroot "$work/root" update-ca-certificates
    base=$(buildah from scratch)
    buildah add -q "$base" "$work/root" /
    buildah commit -q --rm "$base" toolcall-proxy-base
fi
buildah build --pull-never --format docker --layers --target cpu \
    --build-arg BASE=localhost/toolcall-proxy-base -t toolcall-proxy-test .

install -m 644 "$(.venv/bin/toolcall-proxy pull HuggingFaceTB/SmolLM2-135M-Instruct)" "$work/model.gguf"
container=$(buildah from --pull-never toolcall-proxy-test)
buildah run -v "$work/model.gguf:/model.gguf:ro" -v "$PWD/scripts/image_check.py:/check.py:ro" \
    "$container" -- python /check.py
