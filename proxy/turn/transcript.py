"""What a turn holds so far, as text and as tokens."""

import asyncio
from collections.abc import Iterable
from dataclasses import replace

from proxy.constraint.guide import TurnPrefix
from proxy.core.events import Site
from proxy.drivers import Piece
from proxy.turn.context import TurnModel, pieces_of


class Transcript:
    """Owns the pieces of one turn, and its asides.

    An aside is text that the server has put into the turn, such as a note in the reasoning. The model
    sees it, but the parser and the client do not. So positions count the characters of `text`, which
    has no asides, and an aside's position always lies between two pieces.

    `asides` is replaced and never changed in place, so that `Chat` can undo an injection by keeping
    the old dict. It runs on the event loop, and tokenizes on worker threads.
    """

    def __init__(self, model: TurnModel, prefill: Iterable[Piece]) -> None:
        self.pieces = list(prefill)
        self.asides: dict[int, TurnPrefix] = {}
        """By their position in `text`."""
        self._model = model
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
    def aside_tokens(self) -> int:
        return sum(len(aside.tokens) for aside in self.asides.values())

    async def without_asides(self) -> TurnPrefix:
        """The turn as the parser sees it."""
        return TurnPrefix(await self._tokens(self.pieces), self.text)

    async def with_asides(self) -> TurnPrefix:
        """The turn as the model sees it."""
        tokens: list[int] = []
        start = 0
        for position, aside in sorted(self.asides.items()):
            end = self._count_pieces_before(position)
            tokens += await self._tokens(self.pieces[start:end]) + aside.tokens
            start = end
        return TurnPrefix(tokens + await self._tokens(self.pieces[start:]), self.text_with_asides)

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
        """With the one that lies across `position`, if there is one."""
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
        before = asides.get(start, TurnPrefix([], ""))
        aside = TurnPrefix(before.tokens + await self._tokens(hidden), before.text + _text(hidden))
        self.asides = self.asides | {start: aside}
        self.pieces += later

    async def add_paragraph(self, position: int, paragraph: TurnPrefix) -> None:
        """Add an aside after any earlier ones at `position`, with an empty line before it.

        If the text before it ended with a line break, the aside does too, so that the reasoning's
        closer keeps its own line.
        """
        await self._split_token_at(position)
        earlier = self.asides.get(position, TurnPrefix([], ""))
        before = self.text[:position] + earlier.text
        gap = "\n\n"[len(before) - len(before.rstrip("\n")) :]
        end = "\n" * before.endswith("\n")
        aside = TurnPrefix(
            earlier.tokens
            + await self._tokenize(gap)
            + paragraph.tokens
            + await self._tokenize(end),
            earlier.text + gap + paragraph.text + end,
        )
        self.asides = self.asides | {position: aside}

    def add_lead_in(self, lead_in: TurnPrefix) -> None:
        self.asides = self.asides | {len(self.text): lead_in}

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

    async def _tokens(self, pieces: list[Piece]) -> list[int]:
        """The tokens with which the next job repeats these pieces. A stop token is left out."""
        if not self._model.driver.info.capabilities.returns_tokens:
            return await self._tokenize(_text(pieces))
        return [piece.token for piece in pieces if piece.token not in self._model.vocabulary.stops]

    async def _pieces(self, text: str) -> list[Piece]:
        return pieces_of(text, await self._tokenize(text))

    async def _tokenize(self, text: str) -> list[int]:
        return (
            await asyncio.to_thread(self._model.prompt_encoder.continuation, text) if text else []
        )


def _text(pieces: list[Piece]) -> str:
    return "".join(piece.text for piece in pieces)
