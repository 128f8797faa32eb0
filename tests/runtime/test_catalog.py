import pytest

from proxy.core.errors import RequestError
from proxy.runtime.card import ModelCard
from proxy.runtime.catalog import Catalog

CARDS = [
    ModelCard("search", "embedding"),
    ModelCard("owner/Large:Q4_0", "chat"),
    ModelCard("small", "chat"),
    ModelCard("Small", "chat"),
    ModelCard("stored:latest", "chat"),
    ModelCard("code", "embedding"),
]
ALIASES = {
    "claude-*": "stored:latest",
    "claude-*haiku*": "small",
    "title": "small",
    "gpt-?": "small",
    "*[1m]": "Small",
    "text-*": "code",
}


@pytest.mark.parametrize(
    ("name", "kind", "chosen"),
    [
        ("small", "chat", "small"),
        ("Small", "chat", "Small"),
        ("stored", "chat", "stored:latest"),
        ("STORED:latest", "chat", "stored:latest"),
        ("title:latest", "chat", "small"),
        ("claude-opus-5", "chat", "stored:latest"),
        ("claude-3-5-Haiku-latest", "chat", "small"),
        ("gpt-5", "chat", "small"),
        ("opus[1m]", "chat", "Small"),
        ("code:latest", "embedding", "code"),
        ("text-embedding-3-small", "embedding", "code"),
        ("claude-haiku", "embedding", "search"),
        ("anything", "embedding", "search"),
        ("search", None, "search"),
        *(
            (name, "chat", "owner/Large:Q4_0")
            for name in (
                "gpt-55",
                "opus1",
                "text-davinci",
                "../small",
                "",
                None,
                7,
                "claude-" * 999,
            )
        ),
    ],
)
def test_a_name_chooses(name, kind, chosen):
    assert Catalog(CARDS, ALIASES).choose(name, kind).name == chosen


def test_the_default_is_listed_first():
    assert next(iter(Catalog(CARDS).cards)) == "owner/Large:Q4_0"


def test_a_model_of_the_wrong_kind_is_refused_with_those_that_would_do():
    with pytest.raises(RequestError, match=r"small is a chat model, .*: search, code"):
        Catalog(CARDS).choose("small", "embedding")
    with pytest.raises(RequestError, match="no embedding model; name one after the chat model"):
        Catalog(CARDS[1:3]).choose("small", "embedding")
