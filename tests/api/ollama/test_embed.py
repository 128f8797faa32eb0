from contextlib import closing

import numpy as np
import ollama
import pytest
from fastapi.testclient import TestClient

from proxy.api.app import create_app
from proxy.core.settings import ModelSettings, ServerSettings
from proxy.drivers.llama.embedding.loading import load_embedder
from proxy.runtime.embedding import EmbeddingModel
from tests.api.ollama.asking import error, ollama_client, reports
from tests.serving import Served
from tests.tiny_embedding import WIDTH, write_embedding_model


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A server on generated weights that take 16 tokens."""
    path = write_embedding_model(tmp_path_factory.mktemp("embedding") / "e.gguf", context=16)
    with closing(load_embedder(path, "tiny", ModelSettings(threads=1))) as embedder:
        app = create_app(EmbeddingModel(embedder), ServerSettings())
        with TestClient(app, base_url="http://localhost") as http:
            yield http


def test_both_routes_give_the_vectors_of_the_openai_route(served):
    client, texts = ollama_client(served), ["one", "and two"]
    expected = served.post("/v1/embeddings", json={"input": texts}).json()
    vectors = np.array([each["embedding"] for each in expected["data"]])
    answer = client.embed("tiny:latest", texts, options={"num_ctx": None, "num_gpu": 1})
    assert (answer.model, answer.prompt_eval_count) == ("tiny", expected["usage"]["prompt_tokens"])
    assert np.allclose(answer.embeddings, vectors, atol=1e-3)
    assert np.allclose(client.embed("tiny", "one").embeddings, vectors[:1], atol=1e-3)
    assert np.allclose(client.embeddings("tiny", "one").embedding, vectors[0], atol=1e-3)
    widths = [len(client.embed("tiny", "one", dimensions=n).embeddings[0]) for n in (8, 0)]
    assert widths == [8, WIDTH]


def test_a_long_text_is_cut_and_reported_unless_truncate_is_false(served):
    client, texts = ollama_client(served), ["one", "a" * 40]
    with pytest.raises(ollama.ResponseError, match=r"input\[1\] is too long"):
        client.embed("tiny", texts, truncate=False)
    for truncate in (None, True):
        assert client.embed("tiny", texts[1], truncate=truncate).prompt_eval_count == 16
    cuts = reports(served.post("/api/embed", json={"input": texts}))
    assert cuts == ["input[1]: only its first 16 tokens were embedded"]
    assert error(served.post("/api/embeddings", json={"prompt": texts[1]})).startswith("prompt is")


def test_an_empty_request_only_loads(served):
    client = ollama_client(served)
    assert (client.embed("tiny").embeddings, client.embeddings("tiny").embedding) == ([], [])
    (report,) = reports(served.post("/api/embed", json={"input": [], "keep_alive": 0}))
    assert "--idle-unload" in report


def test_a_bad_request_is_refused_by_name(served):
    for fields in ({"keep_alive": "soon"}, {"input": [{"image": "aGk="}]}, {"dimensions": 999}):
        response = served.post("/api/embed", json={"input": "one"} | fields)
        assert error(response).startswith(next(iter(fields)))


def test_a_server_without_an_embedding_model_says_how_to_add_one():
    assert "no embedding model" in error(Served("Hi").post("/api/embed", json={"input": "one"}))
