"""An upstream's vocabulary, learned by asking it to tokenize.

Prompts go to the upstream as token ids and not as text. That way it adds no second BOS, and a
message that spells a control token, such as `<|im_end|>`, stays plain text.
"""

import re
import sys
import threading
from array import array

from cachetools import LRUCache

from proxy.core.errors import UpstreamError
from proxy.core.vocabulary import Vocabulary, tokens_after
from proxy.drivers.upstream.client import UpstreamClient
from proxy.drivers.upstream.kinds import ServerKind

_CONTROL_SHAPES = [
    re.compile(shape)
    for shape in (
        r"<[^\s<>]{1,64}>",  # <|im_end|>
        r"\[/?[A-Z_]{2,32}\]",  # [TOOL_CALLS]
        r"[\[\]][\[\]<~!]{0,2}\w+[\[\]>~!]{2,3}|\]~!?\w[\[\]]|｜\w+｜",  # [e~[, ]~b], ｜DSML｜
    )
]
"""What control tokens look like. No server lists its own, so we ask about text of these shapes."""
_COMMON_EOS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "</s>", "<|endoftext|>", "<eos>")
_ASSUMED_SIZE = 1 << 20
"""The size of a vocabulary whose size the upstream does not give."""
_MAX_CANDIDATES = 50_000
"""Clients' text can hold any number of candidates, so those remembered are dropped at this count."""
_MAX_CACHED_BYTES = 32 << 20
"""The limit for remembered texts and their tokens. That is about a dozen long conversations."""


class RemoteTokenizer:
    """Tokenizes through the upstream's `/tokenize`, and remembers answers to save round trips.

    A prompt is tokenized in parts, which lie between the model's own turns. Without the cache, each
    request of a conversation would take a round trip for each earlier turn.

    `vocabulary` runs once, at start, and sets `_eos` and `_newline`. After that, worker threads
    call `_tokenize` and `_discover` through the `Vocabulary`, several at a time. Only the cache
    needs a lock: an answer never changes, so at worst two threads ask the same question.
    """

    def __init__(self, client: UpstreamClient, kind: ServerKind, model: str) -> None:
        self._client = client
        self._kind = kind
        self._model = {"model": model}
        self._cache: LRUCache[str, tuple[array[int], int]] = LRUCache(
            _MAX_CACHED_BYTES, lambda entry: entry[1]
        )
        """Each text's tokens, and the bytes that the entry takes."""
        self._lock = threading.Lock()
        self._candidates: dict[str, int | None] = {}
        """Each text of a control token's shape that we asked about, and its id if it is one token."""
        self._newline: list[int] = []
        """The tokens of a newline, if this tokenizer puts a space before a text. See `tokens_after`."""
        self._eos = ("", 0)
        """Its text and its id."""

    def vocabulary(self, eos_text: str, size: int | None, template: str) -> Vocabulary:
        """It knows BOS, EOS and the control tokens in `template`, and can discover others later.

        Only those first tokens have their bytes in `pieces`.
        """
        plain, with_bos = self._raw_tokens("a"), self._raw_tokens("a", with_bos=True)
        bos = with_bos[0] if with_bos[0] != plain[0] else None
        eos_text, eos = self._eos = self._find_eos(eos_text, template)
        if self._raw_tokens("\na")[-1:] != plain:
            self._newline = self._raw_tokens("\n")
        controls = self._discover(template) | {eos_text: eos}
        if bos is not None:
            controls[self._detokenize([bos]).strip()] = bos
        controls.pop("", None)
        pieces = [b""] * (size or _ASSUMED_SIZE)
        for text, token in controls.items():
            pieces[token] = text.encode()
        return Vocabulary(
            pieces,
            controls,
            added={},
            stops=frozenset({eos}),
            tokenize=self._tokenize,
            bos=bos,
            eos=eos,
            adds_bos=bos is not None,
            discover=self._discover,
            detokenize=self._detokenize,
        )

    def _find_eos(self, stated: str, template: str) -> tuple[str, int]:
        """The one that the upstream states, or else a common one, preferably from the template."""
        texts = [t for t in (stated, *_COMMON_EOS) if t and len(self._cached_tokens(t)) == 1]
        if not texts:
            raise UpstreamError("the upstream's model has no known token that ends a turn")
        best = min(texts, key=lambda text: (text != stated, text not in template))
        return best, self._cached_tokens(best)[0]

    def _raw_tokens(self, text: str, *, with_bos: bool = False) -> list[int]:
        body = self._model | self._kind.tokenize_fields(text, with_bos=with_bos)
        tokens: list[int] = self._client.post("/tokenize", body, "tokens")
        return tokens

    def _detokenize(self, tokens: list[int]) -> str:
        body = self._model | {"tokens": tokens, "skip_special_tokens": False}
        text: str = self._client.post("/detokenize", body, "content", "prompt", "text")
        return text

    def _cached_tokens(self, text: str) -> list[int]:
        with self._lock:
            entry = self._cache.get(text)
        if entry:
            return entry[0].tolist()
        with self._client.translating_errors():
            tokens = array("q", self._raw_tokens(text))
        if (size := sys.getsizeof(text) + sys.getsizeof(tokens)) <= _MAX_CACHED_BYTES:
            with self._lock:
                self._cache[text] = tokens, size
        return tokens.tolist()

    def _tokenize(self, text: str, continues: bool) -> list[int]:
        return tokens_after(self._newline if continues else [], text, self._cached_tokens)

    def _discover(self, text: str) -> dict[str, int]:
        """The control tokens in `text`: whatever has the shape of one, and is a single token."""
        eos_text = self._eos[0]
        shaped = {found for shape in _CONTROL_SHAPES for found in shape.findall(text)}
        if len(self._candidates) >= _MAX_CANDIDATES:
            self._candidates = {}  # not `clear()`, since another thread may be using the old one
        known = self._candidates
        if new := sorted(found for found in shaped if found not in known and eos_text not in found):
            groups = self._tokenize_each(new)
            with self._client.translating_errors():
                for found, group in zip(new, groups, strict=True):
                    known[found] = group[0] if len(group) == 1 else None
        return {found: id for found in shaped if (id := known.get(found)) is not None}

    def _tokenize_each(self, texts: list[str]) -> list[list[int]]:
        """In one request: the texts are joined with EOS, and the tokens are split at it."""
        eos_text, eos = self._eos
        groups: list[list[int]] = [[]]
        for token in self._raw_tokens(eos_text.join(texts)):
            if token == eos:
                groups.append([])
            else:
                groups[-1].append(token)
        return groups
