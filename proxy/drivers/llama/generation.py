"""One request inside the engine: its tokens so far, and how the next are chosen."""

import codecs
from array import array
from collections.abc import Callable, Sequence

from proxy.core.events import FinishReason
from proxy.core.vocabulary import Vocabulary
from proxy.drivers import Ended, Job, Output, Piece
from proxy.drivers.llama.backend import Logits
from proxy.drivers.llama.cache import Slot
from proxy.drivers.llama.drafts import Drafter
from proxy.drivers.llama.sampling import Sampler, logprobs

Deliver = Callable[[list[Output] | Exception], None]


class Generation:
    def __init__(
        self, job: Job, vocabulary: Vocabulary, deliver: Deliver, banned: Sequence[int] = ()
    ) -> None:
        self.job = job
        self.tokens = array("i", job.tokens)
        self.sampler = Sampler(job.sampling, job.tokens, banned, job.generated)
        self.stops = vocabulary.stops | job.stops
        self.deliver = deliver
        self.outputs: list[Output] = []
        self.delivered_at = 0.0
        self.slot: Slot | None = None
        self.drafter: Drafter | None = None
        self.checkpoint_positions: set[int] = set()
        """The lengths at which a checkpoint is wanted."""
        self.passes = 0
        self.started = self.ended = self.cancelled = self.preempted = False
        self.suspect_until = 0
        """The end of this request's part in a failed pass, which may have been its fault."""
        self.awaited: tuple[Generation, int] | None = None
        """Who is evaluating a prefix that this request waits to share, and that prefix's length."""
        self.turn = 0
        """Orders requests by when they last got a piece of prefill or a draft."""
        self._vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    @property
    def evaluated(self) -> int:
        return len(self.slot.tokens) if self.slot else 0

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.evaluated

    @property
    def alone(self) -> bool:
        """Whether this request gets passes of its own, until it is past where one failed."""
        return self.evaluated < self.suspect_until

    @property
    def room(self) -> int:
        return len(self.job.tokens) + self.job.max_tokens - len(self.tokens)

    def advance(self, rows: list[Logits], draft: list[int]) -> int:
        """Sample from each row for as long as the draft comes true. Returns how much of it did."""
        guide, confirmed = self.job.guide, 0
        self.passes += 1
        for logits in rows:
            token = self._sample(logits)
            if self.ended or confirmed == len(draft) or token != draft[confirmed]:
                break
            confirmed += 1
        while guide and self.job.logprobs is None and not self.ended and (forced := guide.forced()):
            for token in forced:
                if not self.ended:
                    self._append(Piece(token, ""), sampled=False)
        return confirmed

    def _sample(self, logits: Logits) -> int:
        piece = Piece(self.sampler.sample(logits), "")
        if self.job.guide:
            piece.token, piece.overruled = self.job.guide.choose(
                piece.token, lambda mask: self.sampler.sample(logits, mask)
            )
        if self.job.logprobs is not None:
            piece.logprob, piece.alternatives = logprobs(logits, piece.token, self.job.logprobs)
        self._append(piece, sampled=True)
        return piece.token

    def _append(self, piece: Piece, *, sampled: bool) -> None:
        token, piece.passes = piece.token, self.passes
        self.outputs.append(piece)
        if token in self.stops:
            return self._end("stop")
        piece.text = self._decoder.decode(self._vocabulary.pieces[token])
        self.tokens.append(token)
        self.sampler.accept(token)
        if self.job.guide:
            self.job.guide.accept(token)
        if self.drafter:
            self.drafter.accept(token, sampled=sampled)
        if not self.room:
            self._end("length")

    def _end(self, reason: FinishReason) -> None:
        self.outputs.append(Ended(reason))
        self.ended = True
