"""`/v1/embeddings` on generated weights, through the official SDK."""

import base64
from contextlib import closing

import numpy as np
import openai
import pytest
from fastapi.testclient import TestClient
from openai.types import EmbeddingCreateParams

from proxy.api.app import create_app
from proxy.api.embeddings import EmbeddingsBody
from proxy.core.settings import ModelSettings, ServerSettings
from proxy.drivers.llama.embedding.loading import load_embedder
from proxy.runtime.embedding import MAX_INPUTS, EmbeddingModel
from tests.serving import Served
from tests.tiny_embedding import CLS, SEP, WIDTH, WORD_PIECES, write_embedding_model

LIMIT = 128


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = write_embedding_model(tmp_path_factory.mktemp("embedding") / "e.gguf", context=LIMIT)
    with closing(load_embedder(path, "tiny", ModelSettings(threads=1))) as embedder:
        yield EmbeddingModel(embedder)


@pytest.fixture(scope="module")
def create(model):
    with TestClient(create_app(model, ServerSettings())) as http:
        client = openai.OpenAI(
            base_url="http://localhost/v1", api_key="any", http_client=http, max_retries=0
        )
        yield lambda input, **more: client.embeddings.create(
            input=input, **{"model": "tiny"} | more
        )


def vectors(answer):
    return np.array([item.embedding for item in answer.data])


def test_a_list_gives_unit_vectors_in_its_order(create):
    texts = ["one", "number two", "3"]
    answer = create(texts)
    assert (answer.object, answer.model) == ("list", "tiny")
    assert [(item.object, item.index) for item in answer.data] == [
        ("embedding", i) for i in range(3)
    ]
    assert answer.usage.prompt_tokens == answer.usage.total_tokens == 13 + 2 * 3
    assert np.linalg.norm(vectors(answer), axis=1) == pytest.approx([1, 1, 1])
    alone = np.concatenate([vectors(create(text)) for text in texts])
    assert vectors(answer) == pytest.approx(alone, abs=2e-3)
    assert alone[0] != pytest.approx(alone[1], abs=0.02)


def test_it_answers_only_to_its_own_name_and_to_openais(create):
    assert create("a", model="text-embedding-3-small").model == "tiny"
    with pytest.raises(openai.NotFoundError, match="this server has: tiny"):
        create("a", model="nomic-embed-text")


@pytest.mark.parametrize("ids", [[5, 6], [[5, 6]]])
def test_token_ids_under_openais_name_are_refused(create, ids):
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        create(ids, model="text-embedding-ada-002")


@pytest.mark.parametrize(
    "ids", [[5, 6], [CLS, 5], [5, SEP], [SEP, 5, CLS], [5, CLS, SEP, 6], [CLS]]
)
def test_token_ids_without_the_special_tokens_are_refused_under_any_name(create, ids):
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False") as refusal:
        create([[CLS, 5, SEP], ids])
    assert refusal.value.param == "input[1]"
    assert f"[{CLS}, ..., {SEP}]" in refusal.value.body["message"]


def test_both_encodings_hold_the_same_numbers(create):
    text = create("a", encoding_format="base64").data[0].embedding
    numbers = create("a", encoding_format="float").data[0].embedding
    assert np.frombuffer(base64.b64decode(text), "<f4").tolist() == numbers
    assert len(numbers) == WIDTH


def test_token_ids_are_used_as_they_are(create):
    ids = [CLS, WORD_PIECES.index("▁a"), WORD_PIECES.index("b"), SEP]
    assert vectors(create(ids)) == pytest.approx(vectors(create("ab")))
    answer = create([ids, [CLS, 5, SEP]])
    assert (len(answer.data), answer.usage.prompt_tokens) == (2, 7)


@pytest.mark.parametrize("dimensions", [1, 8, WIDTH])
def test_dimensions_cut_and_then_normalise(create, dimensions):
    start = vectors(create("hello"))[0, :dimensions]
    cut = vectors(create("hello", dimensions=dimensions))[0]
    assert cut == pytest.approx(start / np.linalg.norm(start), abs=1e-6)


def test_the_largest_requests_are_served(create):
    assert create("a " * (LIMIT - 2)).usage.prompt_tokens == LIMIT
    assert create([[CLS, *[5] * (LIMIT - 2), SEP]] * 5).usage.prompt_tokens == 5 * LIMIT
    assert len(create([[CLS, 5, SEP]] * MAX_INPUTS, dimensions=1).data) == MAX_INPUTS


REFUSED = {
    "long text": ({"input": ["a", "a " * (LIMIT - 1)]}, "input[1]", "129 tokens"),
    "huge text": ({"input": ["a", "b", " " * 10_000]}, "input[2]", "10000 characters"),
    "long ids": ({"input": [[CLS, SEP], [5] * (LIMIT + 1)]}, "input[1]", "at most 128"),
    "empty text": ({"input": ""}, "input", "is empty"),
    "empty list": ({"input": []}, "input", "is empty"),
    "empty item": ({"input": ["a", ""]}, "input[1]", "is empty"),
    "empty ids": ({"input": [[CLS, SEP], []]}, "input[1]", "is empty"),
    "unknown id": ({"input": [[5, len(WORD_PIECES)]]}, "input[0][1]", "is not a token of tiny"),
    "negative id": ({"input": [5, -1]}, "input[1]", "is not a token"),
    "huge id": ({"input": [1 << 70]}, "input[0]", "is not a token"),
    "mixed": ({"input": ["a", 5]}, "input[1]", "string"),
    "no input": ({"input": None}, "input", "string"),
    "too many": ({"input": ["a"] * (MAX_INPUTS + 1)}, "input", "2049 texts"),
    "too wide": ({"dimensions": WIDTH + 1}, "dimensions", "from 1 to 64"),
    "no width": ({"dimensions": 0}, "dimensions", "from 1 to 64"),
    "encoding": ({"encoding_format": "int8"}, "encoding_format", "'float' or 'base64'"),
    "cutting": ({"truncate_prompt_tokens": 8}, "truncate_prompt_tokens", "is not supported"),
    "prefix": ({"input_type": "query"}, "input_type", "is not supported"),
}


@pytest.mark.parametrize(("fields", "param", "words"), REFUSED.values(), ids=REFUSED)
def test_a_bad_request_is_refused_by_its_field(create, fields, param, words):
    with pytest.raises(openai.BadRequestError) as refusal:
        create("a", extra_body=fields)
    assert refusal.value.param == param
    assert param in refusal.value.body["message"] and words in refusal.value.body["message"]


@pytest.mark.parametrize("text", ["a b c " * 100, "a b c " * 10_000], ids=["long", "huge"])
def test_truncating_keeps_the_closing_token(model, text):
    (tokens,) = model.prepare([text], "input", [])
    assert tokens.tolist() == model.prepare("a b c " * 42, "input")[0].tolist()
    assert (len(tokens), tokens[-1]) == (LIMIT, SEP)


def test_every_field_of_the_sdk_is_known():
    assert EmbeddingCreateParams.__annotations__.keys() - EmbeddingsBody.model_fields.keys() == {
        "user"
    }


def test_a_server_without_an_embedding_model_says_how_to_add_one():
    response = Served().post("/v1/embeddings", json={"input": "a"})
    assert response.status_code == 400
    assert "serve CHAT_MODEL EMBEDDING_MODEL" in response.json()["error"]["message"]
