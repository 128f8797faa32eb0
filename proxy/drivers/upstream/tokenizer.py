"""An upstream's vocabulary, learned by asking it to tokenise. Prompts then go to it as token ids,
which get no second BOS, and in which text from messages stays text."""

import re
from functools import lru_cache

from proxy.core.errors import UpstreamError
from proxy.core.vocabulary import Vocabulary, tokens_after
from proxy.drivers.upstream.kinds import Kind
from proxy.drivers.upstream.link import Link

_SHAPES = [
    re.compile(shape)
    for shape in (
        r"<[^\s<>]{1,64}>",
        r"\[/?[A-Z_]{2,32}\]",
        r"[\[\]][\[\]<~!]{0,2}\w+[\[\]>~!]{2,3}|\]~!?\w[\[\]]|｜\w+｜",
    )
]
"""How control tokens are spelled. No server lists its own."""
_USUAL_ENDS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "</s>", "<|endoftext|>", "<eos>")
_MOST_TOKENS = 1 << 20
_MAX_ASKED = 50_000


class RemoteTokenizer:
    def __init__(self, link: Link, kind: Kind, model: str) -> None:
        self._link = link
        self._kind = kind
        self._model = {"model": model}
        self._short = lru_cache(maxsize=4096)(self._raw_tokens)
        self._asked: dict[str, int | None] = {}
        self._newline: list[int] = []
        self._separator = ("", 0)

    def vocabulary(self, eos_text: str, size: int | None, likely: str) -> Vocabulary:
        """`likely` is text whose control tokens are asked for now."""
        plain, marked = self._raw_tokens("a"), self._raw_tokens("a", with_bos=True)
        bos = marked[0] if marked[0] != plain[0] else None
        ends = [text for text in (eos_text, *_USUAL_ENDS) if text and len(self._short(text)) == 1]
        ends.sort(key=lambda text: (text != eos_text, text not in likely))
        if not ends:
            raise UpstreamError("the upstream's model has no known token that ends a turn")
        eos = self._short(ends[0])[0]
        self._separator = (ends[0], eos)
        if self._raw_tokens("\na")[-1:] != plain:
            self._newline = self._raw_tokens("\n")
        controls = self._discover(likely) | {ends[0]: eos}
        if bos is not None:
            body = self._model | {"tokens": [bos], "skip_special_tokens": False}
            spelled = self._link.post("/detokenize", body, "content", "prompt", "text")
            controls[spelled.strip()] = bos
        controls.pop("", None)
        pieces = [b""] * (size or _MOST_TOKENS)
        for text, token in controls.items():
            pieces[token] = text.encode()
        stops = frozenset({eos})
        return Vocabulary(
            pieces, controls, {}, stops, self._tokenize, bos, eos, bos is not None, self._discover
        )

    def _raw_tokens(self, text: str, *, with_bos: bool = False) -> list[int]:
        body = self._model | self._kind.tokenizing(text, with_bos=with_bos)
        tokens: list[int] = self._link.post("/tokenize", body, "tokens")
        return tokens

    def _tokenize(self, text: str, continues: bool) -> list[int]:
        tokenize = self._short if len(text) < 200 else self._raw_tokens
        return tokens_after(self._newline if continues else [], text, tokenize)

    def _discover(self, text: str) -> dict[str, int]:
        """Whatever has a control token's shape and is one token counts as one."""
        separator, eos = self._separator
        shaped = {found for shape in _SHAPES for found in shape.findall(text)}
        asked = self._asked = self._asked if len(self._asked) < _MAX_ASKED else {}
        if new := sorted(
            found for found in shaped if found not in asked and separator not in found
        ):
            groups: list[list[int]] = [[]]
            for token in self._raw_tokens(separator.join(new)):
                groups.append([]) if token == eos else groups[-1].append(token)
            with self._link.translating_errors():
                for found, group in zip(new, groups, strict=True):
                    asked[found] = group[0] if len(group) == 1 else None
        return {found: id for found in shaped if (id := asked.get(found)) is not None}
