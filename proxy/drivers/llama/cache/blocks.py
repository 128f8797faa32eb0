"""The pieces in which state is stored, and how to find those that a prompt can use.

A list of tokens is cut into *spans* of a fixed length, each named by a hash of all tokens before it.
A *block* holds the cells of some tokens within one span, or else a checkpoint. A block need not fill
its span: with spans of 200 tokens, a turn that ends at token 250 gives the blocks 0-200 and 200-250,
and the next turn adds 250-400 and so on. A prompt that diverges at 220 uses a part of the second.
"""

import hashlib
from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from proxy.drivers.llama.backend import State, StateSizes
from proxy.drivers.llama.cache.slots import shared_length
from proxy.drivers.llama.vision.image_tokens import after_chunk, before_chunk

_BLOCK_BYTES = 32 << 20
"""Copying a block of this size holds up the engine for 1 ms on a GPU, and for a few on a CPU."""
_MIN_SPAN, _MAX_SPAN = 16, 1024
_MAX_IN_SPAN = 512
"""A lookup compares the prompt with each block of a span, and all conversations share the first."""


def span_size_for(sizes: StateSizes) -> int:
    return min(max(_BLOCK_BYTES // max(sizes.cell, 1), _MIN_SPAN), _MAX_SPAN)


@dataclass(eq=False)
class Block:
    """The cells of the tokens from `start` to `end`. If the two are equal, a checkpoint there."""

    parent: bytes
    """The hash of the tokens before its span."""
    tokens: "array[int]"
    """The tokens of its span, up to `end`."""
    start: int
    end: int
    size: int = 0
    """The bytes of its data."""
    data: State | None = None
    """Its copy in RAM."""
    priority: float = 0
    """In RAM, the block with the lowest goes first."""
    used: int = 0
    """When a conversation last used it, in nanoseconds. On disk, the oldest block goes first."""
    lasting: bool = False
    """Whether it belongs to a conversation that is long enough to be written to disk."""
    needed: bool = True
    """Whether a conversation cannot do without it. Most checkpoints are only of use to a branch."""
    written: bool = False
    """Whether it has been sent to the disk, which may have refused it or deleted it since."""

    @property
    def is_checkpoint(self) -> bool:
        return self.start == self.end

    @cached_property
    def name(self) -> str:
        named = self.parent + b"%d %d " % (self.start, self.end) + self.tokens.tobytes()
        return hashlib.sha256(named).hexdigest()[:32]


class Part(NamedTuple):
    """Those tokens of a block that agree with a prompt."""

    block: Block
    start: int
    end: int


@dataclass
class Match:
    """What the store has of some tokens. All three are in the order of the tokens."""

    parts: list[Part] = field(default_factory=list)
    """They do not overlap, and there may be gaps between them."""
    gaps: list[Block] = field(default_factory=list)
    """The blocks that would fill those gaps, and the one up to the tokens' end. They are empty."""
    checkpoints: dict[int, Block] = field(default_factory=dict)

    def parts_from(self, start: int) -> list[Part]:
        """The parts that follow the first `start` tokens, up to the next gap."""
        parts = []
        for part in self.parts:
            if part.start <= start < part.end:
                parts.append(part._replace(start=start))
                start = part.end
        return parts


class _Span(NamedTuple):
    parent: bytes
    start: int
    tokens: "array[int]"

    def block(self, start: int, end: int) -> Block:
        return Block(self.parent, self.tokens[: end - self.start], start, end)


class BlockIndex:
    """Lists each span's blocks. It forgets a block once `exists` says no of it."""

    def __init__(self, key: str, span_size: int, exists: Callable[[Block], bool]) -> None:
        """`key` stands for the model, so that no other model's block is ever found."""
        self._root = hashlib.sha256(f"{key} {span_size}".encode()).digest()
        self._span_size = span_size
        self._exists = exists
        self._spans: dict[bytes, list[Block]] = {}

    def add(self, block: Block) -> None:
        blocks = self._spans.setdefault(block.parent, [])
        blocks[:] = [each for each in blocks if each.name != block.name]
        if len(blocks) >= _MAX_IN_SPAN:
            blocks.remove(min(blocks, key=lambda each: each.used))
        blocks.append(block)

    def remove(self, block: Block) -> None:
        with suppress(KeyError, ValueError):
            self._spans[block.parent].remove(block)

    def clear(self) -> None:
        self._spans.clear()

    def forget_lost(self) -> None:
        kept = ((parent, list(filter(self._exists, each))) for parent, each in self._spans.items())
        self._spans = {parent: blocks for parent, blocks in kept if blocks}

    def checkpoint_at_end(self, tokens: "array[int]") -> Block:
        """The block, still empty, for a checkpoint after `tokens`."""
        *_, last = self._spans_of(tokens)
        return last.block(len(tokens), len(tokens))

    def match(self, tokens: "array[int]") -> Match:
        match = Match()
        for span in self._spans_of(tokens):
            parts = []
            for block in filter(self._exists, self._spans.get(span.parent, ())):
                end = block.end
                if block.tokens != span.tokens:
                    end = span.start + shared_length(block.tokens, span.tokens)
                if not block.is_checkpoint:
                    parts.append(Part(block, block.start, before_chunk(tokens, end)))
                elif end == block.end:
                    match.checkpoints[end] = block
            _cover(span, before_chunk(tokens, span.start + len(span.tokens)), parts, match)
        match.checkpoints = dict(sorted(match.checkpoints.items()))
        return match

    def _spans_of(self, tokens: "array[int]") -> Iterator[_Span]:
        """A span never ends within an image's chunk, since a sequence cannot be cut there."""
        parent, start = self._root, 0
        while start < len(tokens):
            span = _Span(
                parent, start, tokens[start : after_chunk(tokens, start + self._span_size)]
            )
            yield span
            parent = hashlib.sha256(parent + span.tokens.tobytes()).digest()
            start += len(span.tokens)


def _cover(span: _Span, end: int, parts: list[Part], match: Match) -> None:
    """Add to `match` the fewest of `parts` that cover the span up to `end`, and what they leave."""
    at = span.start
    while at < end:
        parts = [part for part in parts if part.end > max(at, part.start)]
        if best := max((p for p in parts if p.start <= at), key=lambda p: p.end, default=None):
            match.parts.append(Part(best.block, at, best.end))
            at = best.end
        else:
            match.gaps.append(span.block(at, min((p.start for p in parts), default=end)))
            at = match.gaps[-1].end
