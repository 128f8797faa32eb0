"""Whether a waiting request can start: it must fit, and must not prefill what another is about to."""

from array import array
from collections.abc import Sequence
from itertools import pairwise

from proxy.drivers.llama.backend import Backend
from proxy.drivers.llama.cache import Cache
from proxy.drivers.llama.generation import Generation
from proxy.drivers.llama.prefixes import WORTH_SHARING, shared_length

_ANSWER_ROOM = 256


class Admission:
    def __init__(self, backend: Backend, cache: Cache, parallel: int) -> None:
        self._backend = backend
        self._cache = cache
        self._answer_room = max(min(_ANSWER_ROOM, backend.size // (2 * parallel)), 1)

    def awaits_prefix(self, generation: Generation, running: Sequence[Generation]) -> bool:
        """Whether a running request is about to evaluate a prefix that this one can then share."""
        if generation.awaited:
            other, length = generation.awaited
            if other.slot and other.evaluated < length:
                return True
            generation.awaited = None
        for other in running:
            if other.passes:
                continue
            shared = shared_length(other.tokens, generation.tokens)
            whole = shared == len(generation.tokens)
            if whole and shared < len(other.tokens):
                shared -= 1  # the other keeps no logits there, so this one evaluates its last token
            if shared <= other.evaluated:
                continue
            if shared - self._cache.usable(generation.tokens) >= (1 if whole else WORTH_SHARING):
                other.checkpoint_positions.add(shared)
                generation.awaited = (other, shared)
                return True
        return False

    def fits(self, generation: Generation, running: Sequence[Generation]) -> bool:
        """Whether the context has room for this request and the running ones, and for some answer."""
        group = [*running, generation]
        needed = sum(len(each.tokens) + min(each.room, self._answer_room) for each in group)
        if not running or needed <= self._backend.size:
            return True
        if generation.preempted:  # its saved state comes back in cells of its own
            return False
        return needed - self._shared_cells([each.tokens for each in group]) <= self._backend.size

    def _shared_cells(self, sequences: "list[array[int]]") -> int:
        """The cells that sharing prefixes saves. A sliding window is never shared."""
        lengths = (shared_length(left, right) for left, right in pairwise(sorted(sequences)))
        return sum(max(length - self._backend.window, 0) for length in lengths)
