"""Images inside the engine: their tokens, their encoding, and their part of a pass."""

from array import array
from bisect import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

from cachetools import LRUCache

from proxy.core.errors import ModelError
from proxy.core.images import Image
from proxy.drivers.llama.backend import Chunk, ChunkShape, Embeddings, Feed, ImageEncoder
from proxy.drivers.llama.cache.slots import Slot
from proxy.drivers.llama.vision.image_tokens import chunk_tokens, chunks_in, position_at
from proxy.support.images import decode


class _Place(NamedTuple):
    """Where in a prompt the chunk with this `number` of an image stands."""

    span: range
    image: Image
    number: int


class Vision:
    """A model's image encoder, and the chunks that it has encoded lately, up to `limit` bytes.

    Those spare the encoder when an image has to be evaluated again, as after an edit of the text
    before it. `key` stands for the projector, so that a state on disk is never taken for another's.
    Any thread may call `tokens`.
    """

    def __init__(self, encoder: ImageEncoder, key: str, limit: int) -> None:
        self.numbers_images = encoder.numbers_images
        self._encoder = encoder
        self._key = key
        self._chunks: LRUCache[tuple[str, int, int], Chunk] = LRUCache(
            limit, getsizeof=lambda chunk: chunk.embeddings.nbytes
        )

    def tokens(self, digest: str, width: int, height: int, number: int = 0) -> tuple[int, ...]:
        """See `ModelInfo.image_tokens`."""
        tokens: list[int] = []
        for part in self._encoder.layout(width, height, number):
            if isinstance(part, ChunkShape):
                tokens += chunk_tokens(f"{self._key} {digest} {number} {len(tokens)}", *part)
            else:
                tokens.append(part)
        return tuple(tokens)

    def cached(self, image: Image, number: int) -> Chunk | None:
        return self._chunks.get((image.digest, image.number, number))

    def prepare(self, image: Image) -> Any:
        """The image in the form that `encode` takes, which may be some hundred megabytes."""
        return self._encoder.prepare(decode(image.data), image.number)

    def encode(self, image: Image, prepared: Any, number: int) -> Chunk:
        chunk = self._encoder.encode(prepared, number)
        if chunk.embeddings.nbytes <= self._chunks.maxsize:
            self._chunks[image.digest, image.number, number] = chunk
        return chunk


class PromptImages:
    """Knows where one prompt's chunks are, and holds the embeddings of the one that is being evaluated.

    Each method takes how many of the prompt's tokens are evaluated. A chunk has passes of its own, since
    not every architecture can mix embeddings and tokens.
    """

    def __init__(self, tokens: "array[int]", images: Sequence[Image]) -> None:
        self._tokens = tokens
        self._places: list[_Place] = []
        self._prepared: tuple[Image, Any] | None = None
        self._chunk: tuple[_Place, Chunk] | None = None
        spans = iter(chunks_in(tokens) if images else ())
        for image in images:
            count = len(chunks_in(image.tokens))
            self._places += (_Place(next(spans), image, number) for number in range(count))
        self._ends = [place.span.stop for place in self._places]

    def text_ahead(self, evaluated: int) -> int:
        """The tokens before the next chunk, or before the end. It is 0 within a chunk."""
        if not self._ends or evaluated >= self._ends[-1]:
            return len(self._tokens) - evaluated
        return max(self._place(evaluated).span.start - evaluated, 0)

    def is_next(self, evaluated: int) -> bool:
        return evaluated < len(self._tokens) and self._tokens[evaluated] < 0

    def left(self, evaluated: int) -> int:
        """The embeddings of the next chunk that are still to be evaluated."""
        return self._place(evaluated).span.stop - evaluated

    def encode(self, vision: Vision, evaluated: int) -> bool:
        """Take one slow step towards the next chunk's embeddings. False once none is needed.

        Preparing the image is one step, and each run of the encoder another.
        """
        place = self._place(evaluated)
        if self._chunk and self._chunk[0] is place:
            return False
        if chunk := vision.cached(place.image, place.number):
            self._chunk = (place, chunk)
            return False
        if not self._prepared or self._prepared[0] is not place.image:
            self._prepared = (place.image, vision.prepare(place.image))
            return True
        chunk = vision.encode(place.image, self._prepared[1], place.number)
        if len(chunk.embeddings) != len(place.span):
            raise ModelError("the projector gave an image another size than it had announced")
        self._chunk = (place, chunk)
        if place.span.stop == self._end_of_image(place):
            self._prepared = None
        return True

    def feed(self, slot: Slot, limit: int) -> Feed:
        """The next pass after `encode`: at most `limit` embeddings, unless they cannot be divided."""
        assert self._chunk
        (place, chunk), start = self._chunk, len(slot.tokens)
        first = place.span.start
        end = min(start + limit, place.span.stop) if chunk.causal else place.span.stop
        rows = slice(start - first, end - first)
        origin = position_at(slot.tokens, first)
        positions = chunk.offsets[rows] + origin * chunk.relative[rows]
        embeddings = Embeddings(chunk.embeddings[rows], positions, chunk.causal)
        return Feed(slot.sequence, start, self._tokens[start:end].tolist(), 0, image=embeddings)

    def _place(self, evaluated: int) -> _Place:
        return self._places[bisect(self._ends, evaluated)]

    def _end_of_image(self, place: _Place) -> int:
        """Where the last chunk ends that needs the same image prepared."""
        return max(each.span.stop for each in self._places if each.image is place.image)
