"""What a turn holds so far, as text and as tokens."""

import asyncio
from collections.abc import Iterable

from proxy.constraint.plan import Written
from proxy.drivers import Piece
from proxy.turn.context import Shared, pieces_of


class Transcript:
    """It may have an aside: text within the turn that the model reads and the parser does not."""

    def __init__(self, shared: Shared, prefill: Iterable[Piece]) -> None:
        self.pieces = list(prefill)
        self.aside = Written([], "")
        self._aside_at = 0
        self._shared = shared

    @property
    def text(self) -> str:
        return _text(self.pieces)

    @property
    def text_as_read(self) -> str:
        text = self.text
        return text[: self._aside_at] + self.aside.text + text[self._aside_at :]

    async def written(self) -> Written:
        """Without the aside."""
        return Written(await self._tokens(self.pieces), self.text)

    async def as_read(self) -> Written:
        """With the aside."""
        count = self._whole_pieces(self._aside_at)
        before, after = [await self._tokens(p) for p in (self.pieces[:count], self.pieces[count:])]
        return Written(before + self.aside.tokens + after, self.text_as_read)

    async def cut(self, position: int, inserted: str) -> list[Piece]:
        """Put `inserted` in place of all from `position` on. Returns the pieces that this drops."""
        count = self._whole_pieces(position)
        kept, dropped = self.pieces[:count], self.pieces[count:]
        rest = self.text[len(_text(kept)) : position] + inserted
        self.pieces = kept + await self._pieces(rest)
        if position < self._aside_at:
            self.aside, self._aside_at = Written([], ""), 0
        return dropped

    async def add_aside(self, position: int, paragraph: Written) -> None:
        """Later paragraphs follow the first, whatever their `position`."""
        if not self.aside.text:
            await self._part_at(position)
            self._aside_at = position
        before = self.text[: self._aside_at] + self.aside.text
        gap = "\n\n"[len(before) - len(before.rstrip("\n")) :]
        end = "\n" * before.endswith("\n")
        self.aside = Written(
            self.aside.tokens + await self._split(gap) + paragraph.tokens + await self._split(end),
            self.aside.text + gap + paragraph.text + end,
        )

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
        if self._shared.driver.info.remote:  # an upstream sends text, not tokens
            return await self._split(_text(pieces))
        return [piece.token for piece in pieces if piece.token not in self._shared.vocabulary.stops]

    async def _pieces(self, text: str) -> list[Piece]:
        return pieces_of(text, await self._split(text))

    async def _split(self, text: str) -> list[int]:
        return await asyncio.to_thread(self._shared.prompter.continuation, text) if text else []


def _text(pieces: list[Piece]) -> str:
    return "".join(piece.text for piece in pieces)
