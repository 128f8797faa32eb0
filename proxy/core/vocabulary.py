"""A model's tokens, and prompts that keep apart what may become a control token and what may not."""

import re
from bisect import bisect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate


@dataclass(frozen=True)
class Markup:
    """Text in which control tokens count."""

    text: str


@dataclass(frozen=True)
class Plain:
    """Text from a message or a tool. No control token begins in it."""

    text: str


@dataclass(frozen=True)
class Generated:
    """Text that this model wrote earlier, with the very tokens that it wrote."""

    text: str
    tokens: tuple[int, ...]


Segment = Markup | Plain | Generated


@dataclass(frozen=True)
class Prompt:
    segments: tuple[Segment, ...]

    @cached_property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments)

    @cached_property
    def _ends(self) -> list[int]:
        return list(accumulate(len(segment.text) for segment in self.segments))

    def slice(self, start: int, end: int) -> list[Segment]:
        """The segments of `text[start:end]`, which must not cut generated text."""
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
    pieces: Sequence[bytes]
    """Each token's bytes. A control token is spelled out."""
    controls: dict[str, int]
    added: dict[str, int]
    """Tokens that are always matched whole, although the model does not call them control tokens."""
    stops: frozenset[int]
    tokenize: Callable[[str, bool], list[int]]
    """Tokenises, control tokens included. The flag says that the text continues other text."""
    bos: int | None = None
    eos: int | None = None
    adds_bos: bool = False
    discover: Callable[[str], dict[str, int]] | None = None
    """The control tokens that a text spells, where they cannot all be known beforehand."""

    def knowing(self, text: str) -> "Vocabulary":
        """This vocabulary, with every control token that `text` spells."""
        found = self.discover(text) if self.discover else {}
        known = found.keys() <= self.controls.keys()
        return self if known else replace(self, controls=self.controls | found)

    def token_text(self, token: int | None) -> str:
        return "" if token is None else self.pieces[token].decode(errors="replace")

    def promote(self, is_markup: Callable[[str], bool], stops: Iterable[str]) -> "Vocabulary":
        """This vocabulary, with the added tokens that a template or format uses as control tokens."""
        controls = self.controls | {t: token for t, token in self.added.items() if is_markup(t)}
        more_stops = {controls[text] for text in stops if text in controls}
        return replace(self, controls=controls, stops=self.stops | more_stops)

    @cached_property
    def control_pattern(self) -> re.Pattern[str]:
        return any_of(self.controls)

    def encode(self, prompt: Prompt, *, continues: bool = False) -> list[int]:
        """The prompt's tokens. Unless it `continues` others, with one BOS if the model wants one."""
        text, tokens = prompt.text, []
        start = offset = 0

        def tokenize(end: int) -> list[int]:
            return self.tokenize(text[start:end], continues or start > 0) if end > start else []

        for segment in prompt.segments:
            end = offset + len(segment.text)
            if isinstance(segment, Generated):
                tokens += [*tokenize(offset), *segment.tokens]
                start = end
            elif isinstance(segment, Plain):
                for at in range(offset, end):
                    # A cut inside the spelling keeps the tokeniser from seeing the token.
                    if self.control_pattern.match(text, at):
                        tokens += tokenize(at + 1)
                        start = at + 1
            offset = end
        tokens += tokenize(len(text))
        if self.adds_bos and not continues and self.bos is not None and tokens[:1] != [self.bos]:
            tokens.insert(0, self.bos)
        return tokens


def tokens_after(newline: list[int], text: str, tokenize: Callable[[str], list[int]]) -> list[int]:
    """The tokens of `text` as it stands after a `newline`, if that is given as its tokens.

    SentencePiece puts a space before any text. A newline, which joins nothing, takes it.
    """
    tokens = tokenize("\n" + text if newline else text)
    return tokens[len(newline) :] if tokens[: len(newline)] == newline else list(tokenize(text))


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern for the longest of `texts`."""
    ordered = sorted(set(texts) - {""}, key=lambda text: (-len(text), text))
    return re.compile("|".join(map(re.escape, ordered)) or "(?!)")
