"""A trace's prompt as the page shows it. It is computed on request, so that tracing stays cheap."""

import base64
import re
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict

from proxy.core.errors import ProxyError
from proxy.core.vocabulary import Vocabulary, any_of
from proxy.inspector.output import Json
from proxy.inspector.trace import Texts
from proxy.prompt.contents import ImageSummary, Share
from proxy.runtime.model import LoadedModel

_EXCERPT_CHARACTERS = 120
"""How much is shown on each side of the place where two prompts diverge."""


def describe_prompt(
    texts: Texts, diverged_at: int, earlier: dict[int, Texts], model: LoadedModel | None
) -> Json:
    """It tokenizes, so it runs on a worker thread. `earlier` are the older traces, by their ids.

    Without a `model`, as after an unload, whatever needs the tokenizer is left out.
    """
    if model and texts.shares is None:
        with suppress(ProxyError):  # an upstream that is down cannot count tokens
            texts.shares = _shares(texts, model)
    return {
        "prompt": texts.prompt,
        "images": [_described(image) for image in texts.contents.images],
        "context": texts.shares and [asdict(share) for share in texts.shares],
        "divergence": _divergence(texts.prompt, earlier),
        "matched_characters": model and _matched_characters(texts, diverged_at, model),
    }


def _described(image: ImageSummary) -> Json:
    """The page may load pictures only from data URLs. This is our own JPEG, never a client's file."""
    url = f"data:image/jpeg;base64,{base64.b64encode(image.thumbnail).decode()}"
    return asdict(image) | {"thumbnail": url}


def _shares(texts: Texts, model: LoadedModel) -> list[Share]:
    """The largest first. What no other share accounts for is the template's own."""
    encoder = model.prompt_encoder
    shares = texts.contents.shares(texts.prompt, texts.asides, encoder.count, encoder.count_tools)
    shares.append(Share("start of the answer", texts.prefill_tokens))
    shares.append(Share("template's markup", texts.prompt_tokens - sum(s.tokens for s in shares)))
    return sorted((share for share in shares if share.tokens > 0), key=lambda share: -share.tokens)


def _matched_characters(texts: Texts, diverged_at: int, model: LoadedModel) -> int | None:
    """How much of the prompt's text the first `diverged_at` tokens spell, for `bench replay`.

    It is counted from the end, since a tokenizer may put a BOS token or a space at the start.
    """
    vocabulary = model.vocabulary
    if vocabulary.discover:  # an upstream does not list its tokens
        return None
    if diverged_at >= texts.prompt_tokens:
        return len(texts.prompt)
    new = [*_pieces(texts, vocabulary)][diverged_at - texts.prompt_tokens :]
    return max(len(texts.prompt) - len(b"".join(new).decode(errors="ignore")), 0)


def _pieces(texts: Texts, vocabulary: Vocabulary) -> Iterator[bytes]:
    """The text of each of the prompt's tokens. An image's last token has all of its label."""
    sizes = {image.label: image.tokens for image in texts.contents.images}
    for index, part in enumerate(re.split(f"({any_of(sizes).pattern})", texts.prompt)):
        if index % 2:
            yield from [b""] * (sizes[part] - 1) + [part.encode()]
        elif part:
            yield from (vocabulary.pieces[token] for token in vocabulary.tokenize(part, index > 0))


def _divergence(prompt: str, earlier: dict[int, Texts]) -> Json | None:
    """Where the prompt first differs from the earlier turn that shares the longest prefix with it.

    This shows why a prompt missed the cache. It is None if one text merely continues the other.
    """
    closest, closest_text, at = None, "", 0
    for id, other in earlier.items():
        text = other.prompt + other.output_with_asides
        if (shared := _shared_length(prompt, text)) >= at:
            closest, closest_text, at = id, text, shared
    if closest is None or at in (len(prompt), len(closest_text)):
        return None
    return {
        "from": closest,
        "shared": prompt[max(0, at - _EXCERPT_CHARACTERS) : at],
        "then": closest_text[at : at + _EXCERPT_CHARACTERS],
        "now": prompt[at : at + _EXCERPT_CHARACTERS],
    }


def _shared_length(left: str, right: str) -> int:
    ends = range(1, len(left) + 1)
    return bisect_left(ends, True, key=lambda end: not right.startswith(left[:end]))
