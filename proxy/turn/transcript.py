"""What a turn holds so far, as text and as tokens."""

import asyncio
from collections.abc import Iterable

from proxy.constraint.decoding.plan import TurnPrefix
from proxy.drivers import Piece
from proxy.turn.context import TurnModel, pieces_of


class Transcript:
    """Owns the turn's pieces, and its asides: text that the model reads and the parser does not."""

    def __init__(self, model: TurnModel, prefill: Iterable[Piece]) -> None:
        self.pieces = list(prefill)
        self.asides: dict[int, TurnPrefix] = {}
        """By their position in the text, which always lies between two pieces."""
        self._model = model

    @property
    def text(self) -> str:
        return _text(self.pieces)

    @property
    def text_as_read(self) -> str:
        text = self.text
        for position, aside in sorted(self.asides.items(), reverse=True):
            text = text[:position] + aside.text + text[position:]
        return text

    @property
    def aside_tokens(self) -> int:
        return sum(len(aside.tokens) for aside in self.asides.values())

    async def written(self) -> TurnPrefix:
        """Without the asides."""
        return TurnPrefix(await self._tokens(self.pieces), self.text)

    async def as_read(self) -> TurnPrefix:
        """With the asides."""
        tokens: list[int] = []
        start = 0
        for position, aside in sorted(self.asides.items()):
            end = self._whole_pieces(position)
            tokens += await self._tokens(self.pieces[start:end]) + aside.tokens
            start = end
        return TurnPrefix(tokens + await self._tokens(self.pieces[start:]), self.text_as_read)

    async def cut(self, position: int, inserted: str) -> list[Piece]:
        """Put `inserted` in place of all from `position` on. Returns the pieces that this drops."""
        count = self._whole_pieces(position)
        kept, dropped = self.pieces[:count], self.pieces[count:]
        rest = self.text[len(_text(kept)) : position] + inserted
        self.pieces = kept + await self._pieces(rest)
        self.asides = {at: aside for at, aside in self.asides.items() if at <= position}
        return dropped

    async def add_paragraph(self, position: int, paragraph: TurnPrefix) -> None:
        """An aside that is set apart from the text before it, and from earlier ones at that place."""
        await self._part_at(position)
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

    async def _part_at(self, position: int) -> None:
        """Split the token that lies across `position`, if there is one."""
        start = self._whole_pieces(position)
        if inside := position - len(_text(self.pieces[:start])):
            end = next(at for at in range(start, len(self.pieces)) if self.pieces[at].text)
            text = self.pieces[end].text
            halves = await self._pieces(text[:inside]) + await self._pieces(text[inside:])
            self.pieces[start : end + 1] = halves

    def _whole_pieces(self, position: int) -> int:
        """How many pieces lie before `position` and end on a whole character."""
        count = length = 0
        for index, piece in enumerate(self.pieces):
            length += len(piece.text)
            if length > position:
                break
            if piece.text:
                count = index + 1
        return count

    async def _tokens(self, pieces: list[Piece]) -> list[int]:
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
