"""All that the model sees in a turn: the prompt, the text so far, and what the server has added."""

import asyncio
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate
from typing import TypeVar

from proxy.core.events import Event, Site
from proxy.core.vocabulary import Generated
from proxy.drivers import Piece
from proxy.parsing import Scanner, SpanScanner
from proxy.turn.context import Prepared, TurnModel, pieces_of
from proxy.turn.policy.steps import Inject
from proxy.turn.trace import Place

_Scanner = TypeVar("_Scanner", bound=Scanner)
_EMPTY = Generated("", ())


class Transcript:
    """The prompt of one turn, its pieces and its asides.

    `prompt` is always the request rendered with `_defined_tools` and `_notes` at the end of its last
    message. An aside is text that the server has put into the turn itself, such as a note in the
    reasoning. The model sees it, but the parser and the client do not. So positions count the
    characters of `text`, which has no asides, and an aside's position always lies between two pieces.

    `asides` is replaced and never changed in place, so that keeping the old dict can undo an injection.
    """

    def __init__(self, model: TurnModel, prepared: Prepared) -> None:
        self.prepared = prepared
        self.request = prepared.request
        self.prompt = prepared.prompt
        self.pieces = list(prepared.prefill)
        self.asides: dict[int, Generated] = {}
        """Each aside, under its position in `text`."""
        self.undefined_tools = set(self.prompt.unseen)
        """The tools whose definitions are to be injected when the model begins to call them."""
        self._model = model
        self._defined_tools: tuple[str, ...] = ()
        self._notes: tuple[str, ...] = ()
        self._has_been_cut = False

    @property
    def text(self) -> str:
        return _text(self.pieces)

    @property
    def text_with_asides(self) -> str:
        """The text with its asides, as the model sees it."""
        text = self.text
        for position, aside in sorted(self.asides.items(), reverse=True):
            text = text[:position] + aside.text + text[position:]
        return text

    @property
    def ends_in_text(self) -> bool:
        """Whether the last piece has text. A stop token has none, nor has the start of a character."""
        return bool(self.pieces and self.pieces[-1].text)

    @property
    def prompt_tokens(self) -> int:
        """How many tokens the prompt, the request's prefill and the asides have together."""
        asides = sum(len(aside.tokens) for aside in self.asides.values())
        return len(self.prompt.tokens) + len(self.prepared.prefill) + asides

    @property
    def tokens_left(self) -> int:
        """How many more tokens the request's limit and the context allow. Asides take only context."""
        room = self._model.driver.info.context_size - self.prompt_tokens
        return min(self.prepared.max_tokens, room) - (len(self.pieces) - len(self.prepared.prefill))

    def count_generated(self, scanner: SpanScanner) -> tuple[int, int]:
        """How many tokens follow the prefill, and how many of those `scanner` has read as reasoning."""
        offsets = [*accumulate((len(piece.text) for piece in self.pieces), initial=0)]
        starts = offsets[len(self.prepared.prefill) : -1]
        return len(starts), sum(
            bisect_left(starts, end) - bisect_left(starts, start)
            for start, end, kind in scanner.spans()
            if kind == "reasoning"
        )

    def new_scanner(self, kind: type[_Scanner], *, stream_arguments: bool = False) -> _Scanner:
        """A parser for this turn's text, which has read none of it."""
        return kind(
            self._model.format,
            self.request.tools,
            self.prompt.ending,
            stream_arguments=stream_arguments,
            answer_is_data=self.request.demanded_answer is not None,
            has_unlisted_tools=self.request.has_unlisted_tools,
        )

    def parse_prefill(self) -> list[Event]:
        if not self.prepared.prefill:
            return []
        scanner = self.new_scanner(Scanner)
        return scanner.feed(_text(self.prepared.prefill)) + scanner.finish("length")

    async def tokens_without_asides(self) -> tuple[int, ...]:
        return await self._tokens(self.pieces)

    async def with_asides(self) -> Generated:
        """The turn as the model sees it."""
        tokens: tuple[int, ...] = ()
        start = 0
        for position, aside in sorted(self.asides.items()):
            end = self._count_pieces_before(position)
            tokens += await self._tokens(self.pieces[start:end]) + aside.tokens
            start = end
        return Generated(self.text_with_asides, tokens + await self._tokens(self.pieces[start:]))

    async def remember(self, sent: str, *, no_calls: bool) -> None:
        """Keep the turn's tokens for the next request, in which the client sends back what was `sent`.

        They would not match that if the request had a prefill, or if they are not UTF-8.
        """
        if self.prepared.prefill or self.prompt.is_raw:
            return
        turn = await self.with_asides()
        if turn.tokens and "\ufffd" not in turn.text:
            request = replace(self.request, allowed_tools=()) if no_calls else self.request
            self._model.prompt_encoder.token_cache.remember(
                self.prepared.id, request, self.prompt.template_text, turn, sent, self._notes
            )

    def dictated(self, start: int) -> list[Site]:
        """The places from `start` on at which the server wrote the text, or a mask chose it.

        There are none before the first rewind but in reasoning, which spares most turns the search.
        """
        sites, at, vocabulary = [], 0, self._model.vocabulary
        for piece in self.pieces if self._has_been_cut else ():
            end = at + len(piece.text)
            if piece.inserted and end > start:
                sites.append(Site(at, end, piece.text))
            elif piece.sampled not in (None, piece.token) and at >= start:
                assert piece.sampled is not None
                is_stop = piece.sampled in vocabulary.stops
                refused = "" if is_stop else vocabulary.token_text(piece.sampled)
                sites.append(
                    Site(at, end, piece.text or vocabulary.token_text(piece.token), refused)
                )
            at = end
        return sites

    def pieces_after(self, position: int) -> list[Piece]:
        """The pieces from `position` on, with any that lies across it."""
        return self.pieces[self._count_pieces_before(position) :]

    async def truncate(self, position: int) -> list[Piece]:
        """Remove the text from `position` on, and return its pieces without any stop token.

        An aside at exactly `position` stays, since it came before the text that is removed.
        """
        await self._split_token_at(position)
        count, self._has_been_cut = self._count_pieces_before(position), True
        self.pieces, removed = self.pieces[:count], self.pieces[count:]
        self.asides = {at: aside for at, aside in self.asides.items() if at <= position}
        return [piece for piece in removed if piece.token not in self._model.vocabulary.stops]

    async def insert(self, text: str) -> None:
        """Append text that the server writes for the model."""
        self.pieces += [replace(piece, inserted=True) for piece in await self._pieces(text)]

    async def hide(self, start: int, end: int) -> None:
        """Make the text from `start` to `end` an aside."""
        asides, later = self.asides, await self.truncate(end)
        hidden = await self.truncate(start)
        before = asides.get(start, _EMPTY)
        aside = Generated(before.text + _text(hidden), before.tokens + await self._tokens(hidden))
        self.asides = self.asides | {start: aside}
        self.pieces += later

    async def inject(self, step: Inject, reasoning_closer: int) -> tuple[str, Place] | None:
        """Return the step's words and where they went, unless the prompt has no place or no room."""
        if self.prompt.is_raw:
            return None
        before = (self.prompt, self._defined_tools, self._notes, self.asides)
        injected = await self._place(step, reasoning_closer)
        if self.tokens_left > 0:
            return injected
        self.prompt, self._defined_tools, self._notes, self.asides = before
        return None

    async def _place(self, step: Inject, reasoning_closer: int) -> tuple[str, Place]:
        """Put the step's words as late as they can go, so that most of the KV cache stays valid."""
        encoder, text = self._model.prompt_encoder, step.text
        if step.kind == "definition":
            self.undefined_tools.remove(step.text)
            text = encoder.definition(next(t for t in self.request.tools if t.name == step.text))
        if step.kind == "lead-in":
            lead_in = await asyncio.to_thread(encoder.aside, text)
            self.asides = self.asides | {len(self.text): lead_in}
            return text, "answer"
        if reasoning_closer:
            await self._add_paragraph(
                reasoning_closer, await asyncio.to_thread(encoder.aside, text)
            )
            return text, "reasoning"
        if step.kind == "definition":
            self._defined_tools += (step.text,)
        else:
            self._notes += (text,)
        self.prompt = await asyncio.to_thread(
            encoder.render, self.request, self._defined_tools, self._notes
        )
        return text, "prompt"

    async def _add_paragraph(self, position: int, paragraph: Generated) -> None:
        """Add an aside after any earlier ones at `position`, with an empty line before it.

        If the text before it ended with a line break, the aside does too, so that the reasoning's
        closer keeps its own line.
        """
        await self._split_token_at(position)
        earlier = self.asides.get(position, _EMPTY)
        before = self.text[:position] + earlier.text
        gap = "\n\n"[len(before) - len(before.rstrip("\n")) :]
        end = "\n" * before.endswith("\n")
        tokens = await self._tokenize(gap) + paragraph.tokens + await self._tokenize(end)
        aside = Generated(earlier.text + gap + paragraph.text + end, earlier.tokens + tokens)
        self.asides = self.asides | {position: aside}

    async def _split_token_at(self, position: int) -> None:
        """Tokenize the two halves of the token that lies across `position`, if there is one."""
        start = self._count_pieces_before(position)
        if inside := position - len(_text(self.pieces[:start])):
            end = next(at for at in range(start, len(self.pieces)) if self.pieces[at].text)
            text, inserted = self.pieces[end].text, self.pieces[end].inserted
            halves = await self._pieces(text[:inside]) + await self._pieces(text[inside:])
            self.pieces[start : end + 1] = [replace(each, inserted=inserted) for each in halves]

    def _count_pieces_before(self, position: int) -> int:
        """How many pieces lie wholly before `position`.

        Pieces without text at the end are left out, since they begin a character that ends later.
        """
        count = length = 0
        for index, piece in enumerate(self.pieces):
            length += len(piece.text)
            if length > position:
                break
            if piece.text:
                count = index + 1
        return count

    async def _tokens(self, pieces: list[Piece]) -> tuple[int, ...]:
        """The tokens with which the next job repeats these pieces. A stop token is left out."""
        if not self._model.driver.info.capabilities.returns_tokens:
            return await self._tokenize(_text(pieces))
        stops = self._model.vocabulary.stops
        return tuple(piece.token for piece in pieces if piece.token not in stops)

    async def _pieces(self, text: str) -> list[Piece]:
        return pieces_of(text, await self._tokenize(text))

    async def _tokenize(self, text: str) -> tuple[int, ...]:
        continuation = self._model.prompt_encoder.continuation
        return tuple(await asyncio.to_thread(continuation, text)) if text else ()


def _text(pieces: Iterable[Piece]) -> str:
    return "".join(piece.text for piece in pieces)
