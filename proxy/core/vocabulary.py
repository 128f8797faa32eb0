"""A model's tokens, and prompts that say where a control token may stand.

A control token is one such as `<|im_end|>`, which gives a prompt its structure. If a user's message
or a tool's result could spell one, it could end its own message and pose as another role. So a
prompt is a list of segments, each of which says who wrote it, and not one string.
"""

import re
from bisect import bisect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from proxy.core.images import Image


@dataclass(frozen=True)
class Markup:
    """Text from the chat template. A control token's spelling in it becomes that token."""

    text: str


@dataclass(frozen=True)
class Plain:
    """Text from a message or a tool. No control token begins in it."""

    text: str


@dataclass(frozen=True)
class Generated:
    """Text that this model generated earlier, with the tokens that it sampled.

    Tokenizing the text again could give other tokens, which would miss the KV cache.
    """

    text: str
    tokens: tuple[int, ...]


@dataclass(frozen=True)
class Shown:
    """An image. The model gets its tokens, and `text` is only a label for those who read the prompt."""

    text: str
    image: Image

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.image.tokens


Segment = Markup | Plain | Generated | Shown


@dataclass(frozen=True)
class Prompt:
    segments: tuple[Segment, ...]

    @cached_property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments)

    @property
    def images(self) -> tuple[Image, ...]:
        return tuple(segment.image for segment in self.segments if isinstance(segment, Shown))

    @cached_property
    def _ends(self) -> list[int]:
        return list(accumulate(len(segment.text) for segment in self.segments))

    def slice(self, start: int, end: int) -> list[Segment]:
        """The segments of `text[start:end]`, which must not cut generated text or an image."""
        found = []
        for index in range(bisect(self._ends, start), len(self.segments)):
            segment = self.segments[index]
            offset = self._ends[index] - len(segment.text)
            if offset >= end:
                break
            found.append(replace(segment, text=segment.text[max(start - offset, 0) : end - offset]))
        return found


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """A model's tokenizer, and its special tokens.

    It never changes, so all threads share it; `with_controls_in` and `promote` return new ones.
    In front of an upstream, `tokenize`, `detokenize` and `discover` wait for an HTTP request, and so
    do the methods that use them. The event loop must leave those to a worker thread.
    """

    pieces: Sequence[bytes]
    """Each token's bytes. A control token is spelled out."""
    controls: dict[str, int]
    added: dict[str, int]
    """Tokens that are always matched whole, although the model does not call them control tokens."""
    stops: frozenset[int]
    """The tokens that end a generation."""
    tokenize: Callable[[str, bool], list[int]]
    """Gives a text's tokens, with control tokens parsed and no BOS. The flag says that the text
    continues other text, and so must not get the space that some tokenizers put before a text."""
    bos: int | None = None
    eos: int | None = None
    adds_bos: bool = False
    discover: Callable[[str], dict[str, int]] | None = None
    """Finds the control tokens in a text. Only an upstream needs it, since none lists its own."""
    detokenize: Callable[[list[int]], str] | None = None
    """Gives the text of tokens. Only an upstream needs it, since `pieces` lacks its bytes."""
    infill: tuple[int, ...] = ()
    """For filling in the middle, if the model can: the tokens before the prefix, suffix and middle."""

    def with_controls_in(self, text: str) -> "Vocabulary":
        """This vocabulary, with every control token that occurs in `text` among its `controls`."""
        found = self.discover(text) if self.discover else {}
        known = found.keys() <= self.controls.keys()
        return self if known else replace(self, controls=self.controls | found)

    def token_text(self, token: int | None) -> str:
        return "" if token is None else self.pieces[token].decode(errors="replace")

    def decode(self, tokens: list[int]) -> str:
        if self.detokenize:
            return self.detokenize(tokens)
        return b"".join(self.pieces[token] for token in tokens).decode(errors="replace")

    def promote(self, is_markup: Callable[[str], bool], stops: Iterable[str]) -> "Vocabulary":
        """This vocabulary, with more control tokens and more stops.

        An added token becomes a control token if the template or format uses it as markup, as many
        do with `<tool_call>`. Each of `stops` that is then a control token becomes a stop.
        """
        controls = self.controls | {t: token for t, token in self.added.items() if is_markup(t)}
        more_stops = {controls[text] for text in stops if text in controls}
        return replace(self, controls=controls, stops=self.stops | more_stops)

    @cached_property
    def control_pattern(self) -> re.Pattern[str]:
        return any_of(self.controls)

    def encode(self, prompt: Prompt, *, continues: bool = False) -> list[int]:
        """The prompt's tokens. They begin with one BOS if the model wants it, unless `continues`.

        Neighbouring segments are tokenized as one text, since a token may span their border.
        """
        text, tokens = prompt.text, []
        start = offset = 0

        def tokenize(end: int) -> list[int]:
            return self.tokenize(text[start:end], continues or start > 0) if end > start else []

        for segment in prompt.segments:
            end = offset + len(segment.text)
            if isinstance(segment, Generated | Shown):
                tokens += [*tokenize(offset), *segment.tokens]
                start = end
            elif isinstance(segment, Plain):
                for at in range(offset, end):
                    # Tokenized apart, `<` and `|im_end|>` cannot become the control token.
                    if self.control_pattern.match(text, at):
                        tokens += tokenize(at + 1)
                        start = at + 1
            offset = end
        tokens += tokenize(len(text))
        if self.adds_bos and not continues and self.bos is not None and tokens[:1] != [self.bos]:
            tokens.insert(0, self.bos)
        return tokens


def tokens_after(newline: list[int], text: str, tokenize: Callable[[str], list[int]]) -> list[int]:
    """The tokens of `text` in the middle of other text.

    SentencePiece puts a space before whatever it is given, which is wrong for a continuation. So
    a newline is put first, to take that space, and its tokens are then dropped. `newline` holds
    those tokens, and is empty where none of this is needed. If the newline merged with the start
    of the text after all, the text is tokenized alone.
    """
    tokens = tokenize("\n" + text if newline else text)
    return tokens[len(newline) :] if tokens[: len(newline)] == newline else list(tokenize(text))


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern that matches any of `texts`, and prefers the longest. With none, it never matches."""
    ordered = sorted(set(texts) - {""}, key=lambda text: (-len(text), text))
    return re.compile("|".join(map(re.escape, ordered)) or "(?!)")
