"""What goes into one pass: a token of each decoding request, then prefill chunks or else drafts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from proxy.drivers.llama.backend import Backend, Feed, State
from proxy.drivers.llama.costs import MIN_CHUNK, Costs
from proxy.drivers.llama.generation import Generation
from proxy.drivers.llama.speculative.proposer import Pricing, Proposal, ProposalError, Proposer

_PADDING = 0


@dataclass
class BatchItem:
    """A request's part of one pass: its next `count` unevaluated tokens, and then a draft."""

    generation: Generation
    count: int
    prefill: bool = False
    draft: list[int] = field(default_factory=list)
    checkpoint: State | None = None
    """The recurrent state before the pass, if nothing else could undo this draft."""
    image: Feed | None = None
    """The feed, if the tokens are an image's."""
    abortable: bool = False
    """Whether a request that arrives aborts the pass, which is too long to wait for."""

    def feed(self) -> Feed:
        """Logits are wanted only for the request's last token, and for each draft token."""
        generation, start = self.generation, self.generation.evaluated
        assert generation.slot
        outputs = 1 + len(self.draft) if self.count == generation.unevaluated else 0
        if self.image:
            return replace(self.image, outputs=outputs)
        tokens = generation.tokens[start : start + self.count].tolist() + self.draft
        return Feed(generation.slot.sequence, start, tokens, outputs, lag=generation.slot.lag)


class Batcher:
    """Shares out the tokens and the rows of logits that one pass can have.

    Prefill and drafts go round robin: the batcher has a clock, stamps each request that gets
    either, and starts with the oldest stamp. The scheduler must run no more requests than
    `Backend.max_outputs`, so that each can have a row of logits.
    """

    def __init__(
        self,
        backend: Backend,
        costs: Costs,
        proposers: Sequence[Proposer],
        fail: Callable[[Generation, Exception], None],
    ) -> None:
        self._backend = backend
        self._costs = costs
        self._proposers = proposers
        self._fail = fail
        self._clock = 0
        self._was_plain = False
        """Whether the last pass had neither prefill nor a draft."""

    def build(
        self, running: Sequence[Generation], *, full_drafts: bool, others_wait: bool
    ) -> list[BatchItem]:
        """The pass of the requests whose next tokens are text.

        `others_wait` says that requests outside the pass have work to do between passes.
        """
        queue = [each for each in _in_serving_order(running) if not each.image_is_next]
        decoding = [generation for generation in queue if self._is_decoding(generation)]
        prefilling = [generation for generation in queue if not self._is_decoding(generation)]
        batch_size = self._backend.batch_size
        if prefilling:
            self._was_plain = False
            batch = _schedule_decode(decoding, batch_size - 1)  # prefill gets at least one token
            room = batch_size - _token_count(batch)
            alone = not (decoding or others_wait)
            return batch + self._schedule_prefill(prefilling, room, alone=alone)
        batch = _schedule_decode(decoding, batch_size)
        self._add_drafts(batch, None if full_drafts else self._costs)
        self._was_plain = not any(item.draft for item in batch)
        return [item for item in batch if item.generation.slot]  # without any that failed just now

    def lengthen(self, item: BatchItem) -> None:
        """Make a prefill chunk that is alone in the engine longer, at the price of being abortable."""
        most = _max_chunk(item.generation)
        size = min(
            self._costs.prefill.chunk_size(most, alone=True, abortable=True),
            self._backend.batch_size,
        )
        item.abortable, item.count = size > item.count, max(size, item.count)

    def next_with_image(self, running: Sequence[Generation]) -> Generation | None:
        """Of the requests whose next tokens are an image's, the one whose turn it is."""
        chosen = next((each for each in _in_serving_order(running) if each.image_is_next), None)
        if chosen:
            self._mark_served(chosen)
        return chosen

    def build_image(self, generation: Generation, running: Sequence[Generation]) -> BatchItem:
        """The pass of a request whose next chunk is encoded. It is as long as one of prefill."""
        assert generation.slot
        alone = not any(map(self._is_decoding, running))
        size = self._costs.prefill.chunk_size(
            generation.images.left(generation.evaluated), alone=alone
        )
        feed = generation.images.feed(generation.slot, min(size, self._backend.batch_size))
        return BatchItem(generation, len(feed.tokens), prefill=True, image=feed)

    def _schedule_prefill(
        self, queue: list[Generation], room: int, *, alone: bool
    ) -> list[BatchItem]:
        """Split one pass's prefill evenly. `alone` says that no other request waits for it."""
        remaining = sum(each.images.text_ahead(each.evaluated) for each in queue)
        budget = min(self._costs.prefill.chunk_size(remaining, alone=alone), room)
        chosen = _first_that_fit(queue, budget)
        batch = []
        # Those that can use the least go first, so that the others get what they leave.
        for index, generation in enumerate(sorted(chosen, key=_max_chunk)):
            fair_share = budget // (len(chosen) - index)
            if count := min(_max_chunk(generation), fair_share):
                budget -= count
                batch.append(BatchItem(generation, count, prefill=True))
                self._mark_served(generation)
        return batch

    def _add_drafts(self, batch: list[BatchItem], costs: Costs | None) -> None:
        """Fill the rest of a decode batch with drafts. Each draft token takes a row of logits."""
        backend, count = self._backend, len(batch)
        pricing = Pricing(costs, _token_count(batch), count, count == 1, interrupts=self._was_plain)
        room = min(backend.max_outputs - count, backend.batch_size - pricing.size)
        if count > 1 and not backend.can_roll_back:
            return self._add_equal_drafts(batch, pricing, room)
        for item in batch:
            generation = item.generation
            if not (generation.may_draft and room and item.count == generation.unevaluated):
                continue
            # A pass yields one token more than it accepts of the draft.
            limit = min(room, generation.tokens_left - 1)
            if not backend.can_roll_back:
                pricing.free = max(backend.snapshots + 1 - item.count, 0)
                # What is evaluated again after a checkpoint must still count as decoding.
                limit = min(limit, max(pricing.free, backend.max_outputs - item.count))
            if not (proposal := self._propose([generation], pricing, limit)):
                continue
            item.draft = generation.cut_at_checkpoint_token(proposal.drafts[0])
            if len(item.draft) > pricing.free and (slot := generation.slot):
                try:
                    item.checkpoint = backend.save_checkpoint(slot.sequence, for_undo=True)
                except Exception as error:
                    self._fail(generation, error)
                    continue
            if item.draft:
                pricing.size, room = pricing.size + len(item.draft), room - len(item.draft)
                pricing.expected, pricing.interrupts = pricing.expected + proposal.gain, False
                self._mark_served(generation)

    def _add_equal_drafts(self, batch: list[BatchItem], pricing: Pricing, room: int) -> None:
        """Give several requests on a recurrent model drafts of one length, or none any.

        Feeds of different lengths would take a pass each, and could not be rolled back; see
        `Backend.snapshots`. So a short guess is padded with tokens that will be rejected.
        """
        generations = [item.generation for item in batch]
        limit = min(self._backend.snapshots, room // len(batch))
        if not limit or not all(each.may_draft and each.unevaluated == 1 for each in generations):
            return
        limit = min(limit, min(each.tokens_left for each in generations) - 1)
        pricing.streams = len(batch)
        if proposal := self._propose(generations, pricing, limit):
            length = max(map(len, proposal.drafts))
            for item, draft in zip(batch, proposal.drafts, strict=True):
                item.draft = draft + [_PADDING] * (length - len(draft))

    def _propose(
        self, generations: list[Generation], pricing: Pricing, limit: int
    ) -> Proposal | None:
        """The proposal that makes the pass fastest."""
        best = None
        try:
            for proposer in self._proposers:
                best = proposer.propose(generations, pricing, limit, best) or best
        except ProposalError as failure:
            self._fail(failure.generation, failure.error)
            return None
        return best

    def _is_decoding(self, generation: Generation) -> bool:
        """Whether it has sampled, and has only that token and a few forced ones to evaluate.

        Tokens that a checkpoint has undone count like forced ones. A longer run of either than a
        draft can be is prefilled, and so is a request that has lost its state.
        """
        return generation.passes > 0 and generation.unevaluated <= self._backend.max_outputs

    def _mark_served(self, generation: Generation) -> None:
        self._clock += 1
        generation.last_served = self._clock


def _in_serving_order(running: Sequence[Generation]) -> list[Generation]:
    """The least recently served first. After a failed pass, just one of the requests in it."""
    isolated = [generation for generation in running if generation.isolated]
    return isolated[:1] or sorted(running, key=lambda generation: generation.last_served)


def _schedule_decode(decoding: list[Generation], budget: int) -> list[BatchItem]:
    """One token for every request, and its forced tokens too while `budget` lasts."""
    room = budget - len(decoding)
    batch = []
    for generation in decoding:
        forced = min(generation.unevaluated - 1, room)
        if forced:
            forced = min(forced, _max_chunk(generation) - 1)
        room -= forced
        batch.append(BatchItem(generation, 1 + forced))
    return batch


def _token_count(batch: list[BatchItem]) -> int:
    """Drafts are not counted."""
    return sum(item.count for item in batch)


def _first_that_fit(queue: list[Generation], budget: int) -> list[Generation]:
    """As many requests as can each have a chunk of a useful size, and always at least one."""
    chosen: list[Generation] = []
    needed = 0
    for generation in queue:
        needed += min(generation.unevaluated, MIN_CHUNK)
        if chosen and needed > budget:
            break
        chosen.append(generation)
    return chosen


def _max_chunk(generation: Generation) -> int:
    """The tokens up to the next image or checkpoint, since a checkpoint is taken between passes."""
    text = generation.images.text_ahead(generation.evaluated)
    ahead = (position - generation.evaluated for position in generation.checkpoint_positions)
    return min([text, *(distance for distance in ahead if distance > 0)])
