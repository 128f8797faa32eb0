import pytest

from proxy.core.errors import InputError, RequestError
from proxy.runtime.catalog import Catalog, ModelCard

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
        ("local", "embedding", "search"),
        (None, "embedding", "search"),
        ("search", None, "search"),
        *((name, "chat", "owner/Large:Q4_0") for name in ("local", "Local:latest", "", None, 7)),
    ],
)
def test_a_name_chooses(name, kind, chosen):
    assert Catalog(CARDS, ALIASES.items()).choose(name, kind).name == chosen


@pytest.mark.parametrize(
    ("name", "kind", "listed"),
    [
        *(
            (name, "chat", "owner/Large:Q4_0, small, Small, stored:latest")
            for name in ("smal", "gpt-55", "text-davinci", "../small", "claude-" * 999)
        ),
        ("searc", "embedding", "search, code"),
        ("claude-haiku", "embedding", "search, code"),
    ],
)
def test_an_unknown_name_is_not_found_among_several(name, kind, listed):
    with pytest.raises(RequestError, match=f"not found; this server has: {listed}$") as refusal:
        Catalog(CARDS, ALIASES.items()).choose(name, kind)
    assert (refusal.value.status, refusal.value.code) == (404, "model_not_found")


def test_only_a_chat_model_answers_to_any_name_when_it_is_alone_of_its_kind():
    catalog = Catalog([CARDS[0], CARDS[2]])
    assert catalog.choose("gpt-5", "chat").name == catalog.choose("gpt-5").name == "small"
    assert catalog.choose("text-embedding-ada-002", "embedding").name == "search"
    with pytest.raises(RequestError, match="not found"):
        catalog.choose("nomic-embed-text", "embedding")
    with pytest.raises(RequestError, match="not found"):
        catalog.choose("gpt-5", "chat", exact=True)


def test_a_star_catches_all_other_names_of_its_kind():
    catalog = Catalog(CARDS, [("*", "small"), ("*", "code"), ("gpt-*", "Small")])
    chosen = [catalog.choose(name, "chat").name for name in ("typo", "gpt-5", "local")]
    assert chosen == ["small", "Small", "owner/Large:Q4_0"]
    assert catalog.choose("typo", "embedding").name == "code"
    with pytest.raises(InputError, match="only one model of a kind"):
        Catalog(CARDS, [("*", "small"), ("*", "Small")])


def test_the_default_is_listed_first():
    assert next(iter(Catalog(CARDS).cards)) == "owner/Large:Q4_0"


def test_a_model_of_the_wrong_kind_is_refused_with_those_that_would_do():
    with pytest.raises(RequestError, match=r"small is a chat model, .*: search, code"):
        Catalog(CARDS).choose("small", "embedding")
    with pytest.raises(RequestError, match="no embedding model; name one after the chat model"):
        Catalog(CARDS[1:3]).choose("small", "embedding")
