"""Writing models into a store as Ollama lays them out."""

import hashlib
import json

LIBRARY = "manifests/registry.ollama.ai/library"


def add_blob(store, data):
    digest = hashlib.sha256(data).hexdigest()
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    (store / "blobs" / f"sha256-{digest}").write_bytes(data)
    return f"sha256:{digest}"


def layer(kind, digest):
    return {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": digest, "size": 1}


def manifest(store, *parts):
    layers = [layer(kind, add_blob(store, b"GGUF other")) for kind in ("projector", "draft")]
    layers += [layer("model", add_blob(store, part)) for part in parts]
    layers.append(layer("template", add_blob(store, b"{{ .Prompt }}")))
    return {"schemaVersion": 2, "layers": layers}


def add(store, place, content):
    """`content` is the weights, or else a manifest."""
    if isinstance(content, bytes):
        content = manifest(store, content)
    (store / place).parent.mkdir(parents=True, exist_ok=True)
    (store / place).write_text(content if isinstance(content, str) else json.dumps(content))
