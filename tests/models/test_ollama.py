import hashlib
import json
from contextlib import closing
from pathlib import Path

import gguf
import pytest

from proxy.core.errors import ModelError
from proxy.core.request import Message, Request
from proxy.core.settings import ModelSettings
from proxy.drivers.llama.loading import load_engine
from proxy.models.ollama_checks import ollama_checks
from proxy.models.resolve import resolve
from proxy.prompt.template import CHATML
from proxy.runtime.model import LoadedModel
from tests.tiny import write_model

LIBRARY = "manifests/registry.ollama.ai/library"


@pytest.fixture
def store(tmp_path):
    return tmp_path / "home" / ".ollama" / "models"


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


def state(store):
    return {path: path.lstat().st_mtime_ns for path in (store, *store.rglob("*"))}


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("tiny:8b", f"{LIBRARY}/tiny/8b"),
        ("tiny3.5", f"{LIBRARY}/tiny3.5/latest"),
        ("Tiny:8B-q4_k_m", f"{LIBRARY}/tiny/8b-q4_K_M"),
        ("library/tiny:8b", f"{LIBRARY}/tiny/8b"),
        ("https://ollama.com/library/tiny:8b", f"{LIBRARY}/tiny/8b"),
        ("someone/tiny", "manifests/registry.ollama.ai/someone/tiny/latest"),
        ("tiny:8b", "manifests-v2/ollama.com/library/tiny/8b"),
        ("hf.co/owner/name:q8_0", "manifests/hf.co/owner/name/Q8_0"),
        ("https://huggingface.co/owner/name", "manifests/hf.co/Owner/Name/latest"),
        ("host.example:5000/team/tiny:1", "manifests/host.example:5000/team/tiny/1"),
    ],
)
def test_a_stored_model_is_used_in_place(tmp_path, store, fake_hub, name, place):
    add(store, f"{LIBRARY}/tiny/other", b"GGUF wrong")
    add(store, place, b"GGUF right")
    before = state(store)
    found = resolve(name, tmp_path / "cache")
    assert (found.name, found.path.parent) == (name, store / "blobs")
    assert found.path.read_bytes() == b"GGUF right"
    assert (state(store), fake_hub.listed) == (before, 0)


def test_the_variable_comes_first_then_the_home_then_the_service(tmp_path, store, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "given"))
    for each in (tmp_path / "service", store, tmp_path / "given"):
        add(each, f"{LIBRARY}/tiny/latest", b"GGUF")
        assert resolve("tiny", tmp_path).path.parent == each / "blobs"


def test_a_folder_of_the_same_name_does_not_hide_a_model(tmp_path, store, monkeypatch):
    add(store, f"{LIBRARY}/tiny/8b", b"GGUF")
    (tmp_path / "tiny").mkdir()
    monkeypatch.chdir(tmp_path)
    assert resolve("tiny:8b", tmp_path).from_ollama


def test_a_manifest_list_gives_the_variant_for_llama_cpp(tmp_path, store):
    variants = [{"runner": "mlx", "digest": f"sha256:{'0' * 64}"}]
    for runner in ("ggml", "llamacpp"):
        child = json.dumps(manifest(store, f"GGUF {runner}".encode()))
        variants.append({"runner": runner, "digest": add_blob(store, child.encode())})
    add(store, f"{LIBRARY}/tiny/latest", b"GGUF older")
    add(store, "manifests-v2/ollama.com/library/tiny/latest", {"manifests": variants})
    assert resolve("tiny", tmp_path).path.read_bytes() == b"GGUF llamacpp"
    (store / "blobs" / variants[2]["digest"].replace(":", "-")).unlink()
    assert resolve("tiny", tmp_path).path.read_bytes() == b"GGUF ggml"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"layers": [layer("model", "../../outside.gguf")]}, "invalid digest"),
        ({"layers": [layer("model", f"sha256:{'0' * 64}/../../x")]}, "invalid digest"),
        ({"manifests": [{"digest": "/outside\n"}]}, "invalid digest"),
        ({"layers": [layer("model", f"sha256:{'0' * 64}")]}, "cannot read the model file"),
        ({"layers": None}, "no GGUF file"),
        ({"layers": [layer("model", 3)]}, "damaged"),
        ("[" * 10_000, "damaged"),
        (b"ggjt", "not a GGUF file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_manifest_is_refused_in_one_line(tmp_path, store, content, cause):
    add(store, f"{LIBRARY}/tiny/latest", content)
    with pytest.raises(ModelError, match=rf"\Acannot use Ollama's tiny: .*{cause}.*\Z"):
        resolve("tiny", tmp_path)


def test_the_hub_stands_in_for_a_broken_copy_of_its_model(tmp_path, store, fake_hub):
    fake_hub.names = ["m-Q8_0.gguf"]
    add(store, "manifests/hf.co/owner/name/Q8_0", "")
    assert resolve("hf.co/owner/name:Q8_0", tmp_path).path == fake_hub.place("m-Q8_0.gguf")


def test_a_missing_model_names_the_stored_tags_or_the_closed_folder(tmp_path, store, monkeypatch):
    def closed(folder):
        raise PermissionError

    for tag in ("8b", "4b"):
        add(store, f"{LIBRARY}/tiny/{tag}", b"GGUF")
    with pytest.raises(ModelError, match=r"no such model: tiny .*Ollama has tiny:4b, tiny:8b$"):
        resolve("tiny", tmp_path)
    monkeypatch.setattr(Path, "iterdir", closed)
    with pytest.raises(ModelError, match="may not read Ollama's folder"):
        resolve("tiny:8b", tmp_path)


def test_an_adapter_is_not_dropped_in_silence(tmp_path, store, caplog):
    content = manifest(store, b"GGUF")
    content["layers"].append(layer("adapter", add_blob(store, b"GGUF adapter")))
    add(store, f"{LIBRARY}/tiny/latest", content)
    resolve("tiny", tmp_path)
    assert "adapter of tiny is not applied" in caplog.text


def served_prompt(name, cache, chat_template=None):
    local = resolve(name, cache)
    settings = ModelSettings(ctx_size=256, cache_disk=0, threads=1, chat_template=chat_template)
    with ollama_checks(local, chat_template):
        engine = load_engine(local.path, local.name, settings)
    with closing(engine):
        return (
            LoadedModel(engine, settings)
            .prepare(Request(messages=(Message("user", "hi"),)))
            .prompt.text
        )


def test_a_split_model_loads_through_links_outside_the_store(tmp_path, store):
    write_model(tmp_path / "m.gguf", split=20)
    parts = [path.read_bytes() for path in sorted(tmp_path.glob("m-*.gguf"))]
    add(store, f"{LIBRARY}/tiny/latest", manifest(store, *parts))
    before = state(store)
    assert all("user\nhi" in served_prompt("tiny", tmp_path) for _ in range(2))
    assert state(store) == before


@pytest.mark.parametrize("template", [None, "{{ if .System }}{{ .System }}{{ end }}", "chatml"])
def test_a_file_with_no_usable_template_needs_the_flag(
    tmp_path, store, monkeypatch, command, template
):
    write = gguf.GGUFWriter.add_chat_template
    monkeypatch.setattr(
        gguf.GGUFWriter, "add_chat_template", lambda self, _: template and write(self, template)
    )
    add(store, f"{LIBRARY}/tiny/latest", write_model(tmp_path / "m.gguf").read_bytes())
    status, said = command("serve", "tiny", "--port", 0, "--cache-dir", tmp_path)
    assert (status, "--chat-template FILE, or serve the hub's GGUF" in said) == (1, True)
    (tmp_path / "own.jinja").write_text("own " + CHATML)
    assert served_prompt("tiny", tmp_path, tmp_path / "own.jinja").startswith("own ")


@pytest.mark.parametrize(
    ("usual", "own"), [(b"llama", b"olama"), (b"blk.0.ffn_up", b"blk.0.mlp_up")]
)
def test_a_layout_of_ollamas_own_points_to_the_hub(tmp_path, store, tiny, usual, own):
    add(store, f"{LIBRARY}/tiny/latest", tiny.read_bytes().replace(usual, own))
    with pytest.raises(ModelError, match="load only in Ollama, so serve the hub's GGUF"):
        served_prompt("tiny", tmp_path)
    with pytest.raises(ModelError) as refusal:
        served_prompt(str(resolve("tiny", tmp_path).path), tmp_path)
    assert "Ollama" not in str(refusal.value)
