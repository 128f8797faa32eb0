"""Nothing that the official `ollama` client can send is lost without a word."""

import types
import typing
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, get_args, get_origin

import pytest
from ollama import _types as client
from pydantic import BaseModel

from proxy.api.http.bodies import validated
from proxy.api.ollama.request import (
    OllamaChatBody,
    OllamaEmbedBody,
    OllamaEmbeddingsBody,
    OllamaGenerateBody,
)
from tests.api.sdk_walk import HONOURED, LISTED, REFUSED, SKIPPED, Walk
from tests.serving import HELLO

NO_EFFECT = {
    "They choose the model, how long it stays, and how the answer is sent.": "model keep_alive stream",
    "They say where and how fast the model runs.": """
        options.numa options.num_batch options.num_gpu options.main_gpu options.low_vram
        options.f16_kv options.logits_all options.vocab_only options.use_mmap options.use_mlock
        options.embedding_only options.num_thread""",
    "They belong to something that is itself refused or reported.": """
        options.num_keep options.mirostat_tau options.mirostat_eta""",
    "Only a result has a tool's name.": """
        messages<system>.tool_name messages<user>.tool_name messages<assistant>.tool_name""",
}
PATTERNS = [pattern for patterns in NO_EFFECT.values() for pattern in patterns.split()]
VALID = {"keep_alive": typing.Literal[60, "5m"], "think": typing.Literal[True, "high"]}
"""For these fields, the walk's own sample texts would be refused."""


def plain(hint):
    """A hint of the client's as the walk knows them, with a TypedDict for each of its models."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (typing.Union, types.UnionType):
        # Where a model may also be given as a mapping, it says what that mapping holds.
        has_model = any(isinstance(a, type) and issubclass(a, BaseModel) for a in arguments)
        members = (a for a in arguments if not (has_model and get_origin(a) is Mapping))
        return typing.Union[*map(plain, members)]
    if origin is Sequence:
        return list[plain(arguments[0])]
    if origin in (Mapping, dict) or hint in (Any, client.Tool.Function.Parameters):
        return dict  # a schema is passed on whole
    if hint is client.Image:
        return str
    if hint is client.Message:
        roles = ("system", "user", "assistant", "tool")
        return typing.Union[*(typed_dict(hint, role=typing.Literal[role]) for role in roles)]
    if hint is client.Tool:
        return typed_dict(hint, type=typing.Literal["function"], function=None)
    if hint is client.Tool.Function:
        return typed_dict(hint, name=str)
    return typed_dict(hint) if isinstance(hint, type) and issubclass(hint, BaseModel) else hint


def typed_dict(model, **required):
    """`required` has the fields that make no sense if left out, each with its hint or with None."""
    hints = {}
    for name, field in model.model_fields.items():
        hint = required.get(name) or VALID.get(name) or plain(field.annotation)
        hints[name] = typing.Required[hint] if field.is_required() or name in required else hint
    return typing.TypedDict(model.__name__, hints, total=False)


def chat(body):
    return (validated(body, OllamaChatBody).translated(context_size=1),)


def generate(body):
    body = validated(body, OllamaGenerateBody)
    return body.translated(context_size=1), body.prompt


REQUEST_TYPES = {
    "chat": (client.ChatRequest, {"messages": HELLO}, chat),
    "generate": (client.GenerateRequest, {"prompt": "Hello"}, generate),
}


@cache
def verdicts(name):
    root, body, translate = REQUEST_TYPES[name]
    return Walk(typed_dict(root), body, translate, PATTERNS).verdicts


@pytest.mark.parametrize("name", REQUEST_TYPES)
def test_all_is_honoured_refused_by_name_reported_or_listed(name):
    accounted_for = (HONOURED, REFUSED, SKIPPED, LISTED)
    assert {path: v for path, v in verdicts(name).items() if v not in accounted_for} == {}
    assert {f"options.{option}" for option in client.Options.model_fields} <= verdicts(name).keys()


def test_nothing_is_listed_that_the_client_lacks_or_that_has_an_effect():
    listed = [path for name in REQUEST_TYPES for path, v in verdicts(name).items() if v == LISTED]
    assert [p for p in PATTERNS if not any(fnmatchcase(path, p) for path in listed)] == []


@pytest.mark.parametrize(
    ("sent", "ours"),
    [(client.EmbedRequest, OllamaEmbedBody), (client.EmbeddingsRequest, OllamaEmbeddingsBody)],
)
def test_each_field_of_an_embedding_request_is_declared(sent, ours):
    """These make no `Request` for the walk to compare, so `test_embed.py` shows their effects."""
    assert sent.model_fields.keys() == ours.model_fields.keys()
