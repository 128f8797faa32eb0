"""Refusing a prompt that is far too long, with work that depends on the context and not on the prompt.

Counts here are lower bounds. What they do not rule out is tokenised whole, and counted exactly.
"""

from collections.abc import Callable, Iterator
from itertools import groupby

from proxy.core.errors import ContextOverflowError
from proxy.core.request import Request
from proxy.core.vocabulary import Generated, Prompt, Vocabulary
from proxy.formats import Format
from proxy.prompt.excerpt import excerpt

_EXACT_CHARACTERS = 200_000
_EXACT_CHARACTERS_A_TOKEN = 6
"""Up to the larger of these a count is exact, since clients drop history by the excess."""
_CHUNK = 1 << 15
_TOKENS_A_CUT = 64
"""The most that a cut adds, as where it falls within a control token's spelling."""


def at_least(vocabulary: Vocabulary, prompt: Prompt, enough: int, characters: int = 0) -> int:
    """A bound on the prompt's tokens. It stops above `enough`, once it has read `characters`."""
    count = 0
    for size, tokens in _chunks(vocabulary, prompt):
        count, characters = count + tokens, characters - size
        if count > enough and characters <= 0:
            break
    return count


def _chunks(vocabulary: Vocabulary, prompt: Prompt) -> Iterator[tuple[int, int]]:
    """The characters of each, and its least tokens. Plain text has no fewer than it has as markup."""
    for generated, run in groupby(prompt.segments, lambda s: isinstance(s, Generated)):
        if generated:
            yield from ((len(s.text), len(s.tokens)) for s in run if isinstance(s, Generated))
            continue
        text = "".join(segment.text for segment in run)
        for start in range(0, len(text), _CHUNK):
            chunk = text[start : start + _CHUNK]
            yield len(chunk), max(len(vocabulary.tokenize(chunk, True)) - _TOKENS_A_CUT, 0)


class Overflow:
    def __init__(self, vocabulary: Vocabulary, format: Format, limit: int) -> None:
        self._vocabulary = vocabulary
        self._format = format
        self._limit = limit
        self._exact = max(_EXACT_CHARACTERS, limit * _EXACT_CHARACTERS_A_TOKEN)

    def check(self, prompt: Prompt) -> None:
        """Before the prompt is tokenised."""
        if len(prompt.text) > self._exact:
            self._refuse_above_limit(at_least(self._vocabulary, prompt, self._limit, self._exact))

    def check_request(self, request: Request, build: Callable[[Request], Prompt]) -> None:
        """Before the request is rendered. Ever larger parts are tried, until one is too long."""
        characters = self._exact
        while part := excerpt(request, self._format, characters):
            surplus = part.surplus
            if any(message.role == "assistant" for message in part.request.messages):
                surplus += self._limit // 2  # our own turns go back in as the model spelled them
            needed = self._limit + surplus
            count = at_least(self._vocabulary, build(part.request), needed, self._exact)
            self._refuse_above_limit(count - surplus)
            characters = int(characters * min(max(1.25 * needed / (count + 1), 1.5), 8))

    def _refuse_above_limit(self, count: int) -> None:
        if count > self._limit:
            raise ContextOverflowError(count, self._limit, exact=False)
