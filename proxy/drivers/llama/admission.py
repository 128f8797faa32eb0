"""Whether a waiting request can start: it must fit, and must not prefill what another is about to."""

from collections.abc import Sequence

from proxy.drivers.llama.backend import Backend
from proxy.drivers.llama.cache.prompt_cache import PromptCache
from proxy.drivers.llama.cache.slots import MIN_SHARED_PREFIX, shared_cells, shared_length
from proxy.drivers.llama.generation import Generation
from proxy.drivers.llama.vision.image_tokens import before_chunk

_OUTPUT_RESERVE = 256
"""The cells set aside for each request's output. Preemption deals with answers that need more."""


class Admission:
    """Answers the scheduler's two questions about a waiting request, on the engine thread.

    It keeps no state that changes. What a request waits for is noted in its `Generation`.
    """

    def __init__(self, backend: Backend, cache: PromptCache, parallel: int) -> None:
        self._backend = backend
        self._cache = cache
        # In a small context, the reserves of all requests together take at most half.
        self._output_reserve = max(min(_OUTPUT_RESERVE, backend.size // (2 * parallel)), 1)

    def awaits_prefix(self, generation: Generation, running: Sequence[Generation]) -> bool:
        """Whether a running request is about to prefill or load a prefix that this one can then share.

        If so, that request is told to end a pass and take a checkpoint where the two diverge.
        """
        if generation.awaited_prefix:
            other, length = generation.awaited_prefix
            if other.slot and other.evaluated < length:
                return True
            generation.awaited_prefix = None
        for other in running:
            if other.is_restoring:  # what it loads from the store can then be shared too
                shared = shared_length(other.tokens, generation.tokens)
                if shared >= self._cache.length_in_context(generation.tokens) + MIN_SHARED_PREFIX:
                    return True
                continue
            if length := self._prefix_worth_awaiting(generation, other):
                other.checkpoint_positions.add(length)
                generation.awaited_prefix = (other, length)
                return True
        return False

    def fits(self, generation: Generation, running: Sequence[Generation]) -> bool:
        """Whether the KV cache has room for this request and the running ones, with some output."""
        group = [*running, generation]
        needed = sum(
            len(each.tokens) + min(each.tokens_left, self._output_reserve) for each in group
        )
        if not running or needed <= self._backend.size:
            return True
        if generation.preempted:  # the estimate of shared cells has just proved too high
            return False
        shared = shared_cells([each.tokens for each in group], self._backend.window)
        return needed - shared <= self._backend.size

    def _prefix_worth_awaiting(self, generation: Generation, other: Generation) -> int:
        """The length of the common prefix, if waiting for `other` to prefill it pays; else 0."""
        if other.passes:
            return 0  # its prefill is over
        shared = shared_length(other.tokens, generation.tokens)
        whole_prompt = shared == len(generation.tokens)
        if whole_prompt and shared < len(other.tokens):
            shared -= 1  # the other keeps no logits there, so this one evaluates its last token
        shared = before_chunk(generation.tokens, shared)
        least = 1 if whole_prompt else MIN_SHARED_PREFIX
        if shared <= other.evaluated or shared < least:
            return 0
        return shared if shared - self._cache.reusable_length(generation.tokens) >= least else 0
