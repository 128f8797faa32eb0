"""A scratch cache folder, hub cache and Ollama store, laid out as their owners lay them out."""

import hashlib
import json
import os

from huggingface_hub import constants

from proxy.models.hub import client as hub
from proxy.models.ollama import store as ollama

MAIN, OLD = "a" * 40, "b" * 40


class Disk:
    """While these three places are in use, the real ones are out of reach, and so is the hub."""

    def __init__(self, root, monkeypatch):
        self.root, self.hub, self.ollama = root, root / "hub", root / "ollama"
        self.cache, self.models = root / "cache", root / "cache" / "models"
        self.models.mkdir(parents=True)
        monkeypatch.setenv("HOME", str(root / "home"))
        monkeypatch.setenv("HF_HUB_CACHE", str(self.hub))
        monkeypatch.setenv("OLLAMA_MODELS", str(self.ollama))
        monkeypatch.setenv("TOOLCALL_PROXY_CACHE_DIR", str(self.cache))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(self.hub))
        monkeypatch.setattr(ollama, "SERVICE_STORE", root / "service")
        monkeypatch.setattr(hub, "list_files", _no_network)
        monkeypatch.setattr(hub, "download", _no_network)

    def repository(self, name="owner/name"):
        return self.hub / f"models--{name.replace('/', '--')}"

    def download(self, name, repository="owner/name", commit=MAIN, ref="main", data=None):
        """Files of the same name share a blob, unless `data` differs."""
        folder, data = self.repository(repository), data or f"GGUF {name}".encode()
        blob = write(folder / "blobs" / hashlib.sha256(data).hexdigest(), data)
        if ref:
            write(folder / "refs" / ref, commit.encode())
        link = folder / "snapshots" / commit / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))
        return link

    def point(self, name, target):
        """Write a pointer, which needs nothing but the path."""
        return write(self.models / f"{name}.json", json.dumps({"path": str(target)}).encode())

    def convert(self, name, data=b"GGUF"):
        write(self.models / f"{name}.lock", b"")
        return write(self.models / f"{name}.gguf", data)

    def pull_with_ollama(self, place, data=b"GGUF of Ollama"):
        digest = hashlib.sha256(data).hexdigest()
        layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}
        write(self.ollama / "manifests" / place, json.dumps({"layers": [layer]}).encode())
        return write(self.ollama / "blobs" / f"sha256-{digest}", data)

    def files(self):
        return {path for path in self.root.rglob("*") if path.is_symlink() or path.is_file()}


def write(path, data=b"GGUF"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def _no_network(*arguments, **options):
    raise AssertionError("the hub was asked")
