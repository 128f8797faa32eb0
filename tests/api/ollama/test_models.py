import re
from datetime import UTC, datetime

import ollama
import pytest
from fastapi.testclient import TestClient

from proxy.api.app import assemble
from proxy.core.errors import UpstreamError
from proxy.core.request import Sampling
from proxy.core.settings import Access, ModelSettings, ServerSettings, Upstream
from proxy.drivers import MemoryUse, ModelFile
from proxy.drivers.upstream.connecting import connect
from proxy.runtime.catalog import Catalog, ModelCard
from tests.api.ollama.asking import Unloadable, ollama_client
from tests.serving import Served, listening

FILE = ModelFile(900, 86400, "qwen3", 1_720_000_000, "Q4_K_M", 2048)
CARDS = [
    ModelCard("search", "embedding", 512, file=ModelFile(40, 0, "bert", 22_000_000, "F16", 384)),
    ModelCard("org/big", "chat", 8192, file=FILE, memory=MemoryUse(300, 700), thinks=True),
    ModelCard("small:1b", "chat", 4096, sampling=Sampling(temperature=0.699999988)),
]


@pytest.fixture(scope="module")
def several():
    """The routes that need no model, on a catalog of three."""
    models = Unloadable(*CARDS)
    models.catalog.loaded |= {"org/big": None, "search": 86400.5}
    return TestClient(assemble(models, ServerSettings()), "http://localhost")


def test_tags_lists_every_model_with_the_default_first(several):
    big, *_ = models = ollama_client(several).list().models
    assert [each.model for each in models] == ["org/big", "small:1b", "search"]
    assert len({each.digest for each in models}) == 3
    assert (big.size, big.modified_at) == (900, datetime(1970, 1, 2, tzinfo=UTC))
    assert (big.details.parameter_size, big.details.quantization_level) == ("1.7B", "Q4_K_M")


@pytest.mark.parametrize(
    ("name", "context", "capabilities"),
    [
        ("org/big:latest", 8192, ["completion", "tools", "thinking"]),
        ("small:1b", 4096, ["completion", "tools"]),
        ("search:latest", 512, ["embedding"]),
        ("local", 8192, ["completion", "tools", "thinking"]),
    ],
)
def test_show_gives_the_capabilities_and_the_served_context(several, name, context, capabilities):
    shown = ollama_client(several).show(name)
    assert shown.capabilities == capabilities
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == context
    assert shown.parameters.split()[:2] == ["num_ctx", str(context)]


def test_show_takes_the_older_name_and_gives_the_sampling_defaults(several):
    shown = several.post("/api/show", json={"model": "", "name": "small:1b"}).json()
    assert shown["parameters"].split() == ["num_ctx", "4096", "temperature", "0.7"]


def test_ps_lists_what_is_loaded_and_until_when(several):
    big, search = ollama_client(several).ps().models
    assert (big.model, big.size, big.size_vram, big.context_length) == ("org/big", 1000, 700, 8192)
    assert big.expires_at.year > 2300
    assert (search.model, search.expires_at.timestamp()) == ("search", 86400.5)


def test_the_version_is_three_numbers_that_clients_accept(several):
    version = several.get("/api/version").json()["version"]
    assert tuple(map(int, version.split("."))) >= (0, 6, 4)


@pytest.fixture(scope="module")
def aliased():
    models = Unloadable()
    models.catalog = Catalog(CARDS[:2], [("gpt-oss:20b", "org/big"), ("claude-*", "org/big")])
    return ollama_client(TestClient(assemble(models, ServerSettings()), "http://localhost"))


def test_tags_lists_an_alias_as_a_copy_of_its_model(aliased):
    big, _, alias = aliased.list().models
    assert (alias.model, alias.digest) == ("gpt-oss:20b", big.digest)


@pytest.mark.parametrize("name", ["org/big:latest", "search", "gpt-oss:20b", "claude-x", "local"])
def test_a_served_model_can_be_shown_and_pulled(aliased, name):
    assert aliased.show(name).capabilities
    assert aliased.pull(name).status == "success"
    assert [each.status for each in aliased.pull(name, stream=True)] == ["success"]


def test_an_unknown_model_can_be_neither(aliased):
    for ask in (aliased.show, aliased.pull):
        with pytest.raises(ollama.ResponseError, match="'llama3' not found") as refusal:
            ask("llama3")
        assert refusal.value.status_code == 404
    with pytest.raises(ollama.ResponseError, match="toolcall-proxy pull"):
        list(aliased.pull("llama3", stream=True))


def test_the_root_is_the_inspector_only_for_a_browser(several):
    assert (several.get("/").text, several.head("/").status_code) == ("Ollama is running", 200)
    assert "<html" in several.get("/", headers={"accept": "text/html,*/*;q=0.8"}).text


def test_managing_models_is_refused_with_what_to_do(tmp_path):
    served, blob = Served("Hi"), tmp_path / "model.gguf"
    blob.write_bytes(b"GGUF")
    client = ollama_client(served)
    for manage, advice in [
        (lambda: client.push("x"), "publish"),
        (lambda: client.create("x", from_="y"), "GGUF file"),
        (lambda: client.create_blob(blob), "GGUF file"),
        (lambda: client.copy("x", "y"), "alias"),
        (lambda: client.delete("x"), "models rm"),
    ]:
        with pytest.raises(ollama.ResponseError, match=advice) as refusal:
            manage()
        assert (refusal.value.status_code, type(refusal.value.error)) == (400, str)
    document = served.get("/openapi.json")
    assert "/api/chat" in document.json()["paths"]
    named = set(re.findall(r'"#/components/schemas/([^"]+)"', document.text))
    assert named <= document.json()["components"]["schemas"].keys()


def test_the_key_guards_these_routes_and_upstream_knows_us_despite_them():
    with listening(Served("Hi", access=Access("secret")).app) as url:
        with (
            ollama.Client(url, trust_env=False) as client,
            pytest.raises(ollama.ResponseError, match="API key"),
        ):
            client.list()
        with ollama.Client(
            url, trust_env=False, headers={"authorization": "Bearer secret"}
        ) as client:
            assert client.ps().models[0].model == "scripted"
        with pytest.raises(UpstreamError, match="toolcall-proxy itself"):
            connect(Upstream(url, key="secret"), ModelSettings(), lambda *_: {})
