"""One request inside the engine: its tokens so far, and how the next are chosen."""

import codecs
from collections.abc import Callable, Sequence
from time import perf_counter

from proxy.core.events import FinishReason
from proxy.core.images import without_embeddings
from proxy.core.vocabulary import Vocabulary
from proxy.drivers import Ended, Job, Output, Piece
from proxy.drivers.llama.backend import Row
from proxy.drivers.llama.cache.slots import Slot, salted
from proxy.drivers.llama.sampling.sampler import Sampler, logprobs
from proxy.drivers.llama.vision.encoding import PromptImages

Deliver = Callable[[list[Output] | Exception], None]
"""Passes outputs, or the error that ends them, from the engine thread to the event loop."""


class Generation:
    """One job's tokens, its sampler, and the outputs that have not been delivered yet.

    `tokens` is the `salted` prompt and all that was generated, except a final stop token. While the
    request runs, its slot holds the first `evaluated` of them. The rest is what remains of the prompt
    or, when decoding, the last sampled token and any forced tokens after it.

    The event loop makes a generation and hands it to the engine thread. After that it only sets
    `cancelled`, which the scheduler checks at each step.
    """

    def __init__(
        self, job: Job, vocabulary: Vocabulary, deliver: Deliver, banned: Sequence[int] = ()
    ) -> None:
        self.job = job
        self.tokens = salted(job.tokens, job.cache_salt)
        self.images = PromptImages(self.tokens, job.images)
        text = without_embeddings(job.tokens) if job.images else job.tokens
        self.sampler = Sampler(job.sampling, text, banned, job.generated)
        self.needs_whole_rows = (
            self.sampler.needs_whole_rows
            or job.logprobs is not None
            or bool(job.guide and job.guide.has_grammar)
        )
        self.stops = vocabulary.stops | job.stops
        self.deliver = deliver
        self.outputs: list[Output] = []
        self.delivered_at = 0.0
        self.slot: Slot | None = None
        self.may_draft = False
        self.on_token: Callable[[int, bool], None] | None = None
        """A proposer's way to learn of each new token, and whether the model sampled it."""
        self.checkpoint_positions: set[int] = set()
        """The lengths at which a checkpoint is wanted."""
        self.diverged_at = 0
        """How far its prompt agreed with a cached one when it got its slot."""
        self.passes = 0
        """How often logits have been sampled from. It is 0 until the prompt's prefill is over."""
        self.started = self.ended = self.cancelled = self.preempted = False
        self.was_aborted = False
        """Whether it has lost a pass to another request. That happens only once."""
        self.isolated_until = 0
        """The end of this request's part in a failed pass, which may have been its fault."""
        self.awaited_prefix: tuple[Generation, int] | None = None
        """Who is prefilling a prefix that this request waits to share, and that prefix's length."""
        self.last_served = 0
        """The batcher's clock when this request last got a prefill chunk or a draft."""
        self._vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    @property
    def evaluated(self) -> int:
        return len(self.slot.tokens) if self.slot else 0

    @property
    def unevaluated(self) -> int:
        return len(self.tokens) - self.evaluated

    @property
    def is_restoring(self) -> bool:
        """Whether it has a slot that cannot run yet."""
        return bool(self.slot and self.slot.restoring)

    @property
    def image_is_next(self) -> bool:
        return self.images.is_next(self.evaluated)

    @property
    def isolated(self) -> bool:
        """Whether this request gets passes of its own, until it is past where one failed."""
        return self.evaluated < self.isolated_until

    @property
    def tokens_left(self) -> int:
        """How many more may be generated."""
        return len(self.job.tokens) + self.job.max_tokens - len(self.tokens)

    @property
    def checkpoint_token_is_next(self) -> bool:
        return self.unevaluated > 0 and self.tokens[self.evaluated] in self.job.checkpoint_tokens

    def cut_at_checkpoint_token(self, draft: list[int]) -> list[int]:
        """A draft stops short of such a token, so that a checkpoint can be taken just before it."""
        ends = (at for at, token in enumerate(draft) if token in self.job.checkpoint_tokens)
        return draft[: next(ends, None)]

    def flush(self) -> None:
        outputs, self.outputs, self.delivered_at = self.outputs, [], perf_counter()
        self.deliver(outputs)

    def advance(self, rows: list[Row], draft: list[int]) -> int:
        """Sample from one pass's logits, and return how many draft tokens were accepted.

        The first row follows the last real token, and each further row follows a draft token, so it
        is valid only if that token was in fact sampled. With the draft `a b c`, sampling `a b x`
        adds three tokens and accepts two.
        """
        accepted = 0
        self.passes += 1
        for logits in rows:
            token = self._sample(logits)
            if self.ended or accepted == len(draft) or token != draft[accepted]:
                break
            accepted += 1
        if self.job.logprobs is None:  # a forced token has no logits to give a log probability
            self._fast_forward()
        return accepted

    def _fast_forward(self) -> None:
        """Append the tokens that the guide forces, without asking the model."""
        guide = self.job.guide
        while guide and not self.ended and (forced := guide.forced()):
            for token in forced:
                if not self.ended:
                    self._append(Piece(token, "", inserted=True))

    def _sample(self, logits: Row) -> int:
        piece = Piece(self.sampler.sample(logits), "")
        if self.job.guide:
            piece.sampled = piece.token
            piece.token = self.job.guide.choose(
                piece.token, lambda mask: self.sampler.sample(logits, mask)
            )
        if self.job.logprobs is not None:
            piece.logprob, piece.alternatives = logprobs(logits, piece.token, self.job.logprobs)
        self._append(piece)
        return piece.token

    def _append(self, piece: Piece) -> None:
        token, piece.passes = piece.token, self.passes
        self.outputs.append(piece)
        if token in self.stops:
            return self._end("stop")
        piece.text = self._decoder.decode(self._vocabulary.pieces[token])
        self.tokens.append(token)
        self.sampler.accept(token)
        if self.job.guide:
            self.job.guide.accept(token)
        if self.on_token:
            self.on_token(token, not piece.inserted)
        if not self.tokens_left:
            self._end("length")

    def _end(self, reason: FinishReason) -> None:
        self.outputs.append(Ended(reason))
        self.ended = True
