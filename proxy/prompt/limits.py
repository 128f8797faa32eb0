"""Refusing a far too long prompt, at a cost that depends on the context size and not on the prompt.

The counts here are lower bounds. A prompt that they do not rule out is tokenized in full later, and
counted exactly.
"""

from collections.abc import Callable, Iterator
from itertools import groupby

from proxy.core.errors import ContextOverflowError
from proxy.core.request import Request
from proxy.core.vocabulary import Generated, Prompt, Shown, Vocabulary
from proxy.formats import Format
from proxy.prompt.excerpt import excerpt

_EXACT_CHARACTERS = 200_000
_EXACT_CHARACTERS_PER_TOKEN = 6
"""A prompt within the larger of these two sizes is never refused on a lower bound.

Its error should give the exact count, because clients use the excess to decide how much history to
drop.
"""
_CHUNK_CHARACTERS = 1 << 15
_TOKENS_PER_CUT = 64
"""The most tokens that a cut between chunks can add, as when it splits a control token."""


def token_lower_bound(
    vocabulary: Vocabulary, prompt: Prompt, enough: int, characters: int = 0
) -> int:
    """A lower bound on the prompt's tokens.

    Counting stops once the bound exceeds `enough` and at least `characters` have been tokenized.
    """
    count = 0
    for size, tokens in _chunks(vocabulary, prompt):
        count, characters = count + tokens, characters - size
        if count > enough and characters <= 0:
            break
    return count


def _chunks(vocabulary: Vocabulary, prompt: Prompt) -> Iterator[tuple[int, int]]:
    """For each chunk of the prompt, its characters and a lower bound on its tokens.

    Plain text is tokenized as if it were markup, which can only give fewer tokens.
    """
    for has_tokens, run in groupby(prompt.segments, lambda s: isinstance(s, Generated | Shown)):
        if has_tokens:
            yield from (
                (len(s.text), len(s.tokens)) for s in run if isinstance(s, Generated | Shown)
            )
            continue
        text = "".join(segment.text for segment in run)
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            chunk = text[start : start + _CHUNK_CHARACTERS]
            yield len(chunk), max(len(vocabulary.tokenize(chunk, True)) - _TOKENS_PER_CUT, 0)


class OverflowCheck:
    """Raises `ContextOverflowError` early for one model, whose context holds `limit` tokens.

    Its fields never change, so worker threads share it.
    """

    def __init__(self, vocabulary: Vocabulary, format: Format, limit: int) -> None:
        self._vocabulary = vocabulary
        self._format = format
        self._limit = limit
        self._exact_characters = max(_EXACT_CHARACTERS, limit * _EXACT_CHARACTERS_PER_TOKEN)

    def check(self, prompt: Prompt) -> None:
        """Checks a rendered prompt before it is tokenized."""
        if len(prompt.text) > self._exact_characters:
            self._refuse_above_limit(
                token_lower_bound(self._vocabulary, prompt, self._limit, self._exact_characters)
            )

    def check_request(self, request: Request, build: Callable[[Request], Prompt]) -> None:
        """Checks a request before it is rendered.

        Ever larger excerpts are rendered with `build`, until one is too long or would be the whole.
        """
        characters = self._exact_characters
        while part := excerpt(request, self._format, characters):
            surplus = part.surplus
            if any(message.role == "assistant" for message in part.request.messages):
                # Our own past turns are put back as the model generated them, which may be shorter
                # than the template's spelling.
                surplus += self._limit // 2
            needed = self._limit + surplus
            count = token_lower_bound(
                self._vocabulary, build(part.request), needed, self._exact_characters
            )
            self._refuse_above_limit(count - surplus)
            # Aim a little above the size that would be refused, and grow 1.5 to 8 times.
            characters = int(characters * min(max(1.25 * needed / (count + 1), 1.5), 8))

    def _refuse_above_limit(self, count: int) -> None:
        if count > self._limit:
            raise ContextOverflowError(count, self._limit, exact=False)
