"""What goes into one pass: a token of every decoding request, then prefill or else drafts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from proxy.drivers.llama.backend import Backend, Feed
from proxy.drivers.llama.costs import Costs
from proxy.drivers.llama.drafts import MAX_DRAFT
from proxy.drivers.llama.generation import Generation
from proxy.drivers.llama.prefill_cost import SMALLEST_PIECE


@dataclass
class Work:
    """A request's part of a pass: `count` of its unread tokens, and a draft after the last."""

    generation: Generation
    count: int
    prefill: bool = False
    draft: list[int] = field(default_factory=list)

    def feed(self) -> Feed:
        generation, start = self.generation, self.generation.evaluated
        assert generation.slot
        tokens = generation.tokens[start : start + self.count].tolist() + self.draft
        outputs = 1 + len(self.draft) if self.count == generation.unread else 0
        return Feed(generation.slot.sequence, start, tokens, outputs)


class Batcher:
    """Needs no more running requests than `Backend.max_outputs`, so that each can have its row."""

    def __init__(
        self, backend: Backend, costs: Costs, fail: Callable[[Generation, Exception], None]
    ) -> None:
        self._backend = backend
        self._costs = costs
        self._fail = fail
        self._turn = 0

    def build(self, running: Sequence[Generation], *, full_drafts: bool) -> list[Work]:
        """The next pass. What there is not enough of goes to whoever has waited longest for it."""
        suspects = [generation for generation in running if generation.alone]
        queue = suspects[:1] or sorted(running, key=lambda generation: generation.turn)
        decoding = [generation for generation in queue if _decodes(generation)]
        prefilling = [generation for generation in queue if not _decodes(generation)]
        spare = self._backend.batch_size - len(decoding) - bool(prefilling)
        batch = []
        for generation in decoding:
            forced = min(generation.unread - 1, spare)
            spare -= forced
            batch.append(Work(generation, 1 + forced))
        if prefilling:
            return batch + self._prefill(prefilling, spare + 1, alone=not decoding)
        self._add_drafts(batch, None if full_drafts else self._costs)
        return [work for work in batch if work.generation.slot]

    def _prefill(self, queue: list[Generation], room: int, *, alone: bool) -> list[Work]:
        budget = min(self._costs.piece(sum(each.unread for each in queue), alone=alone), room)
        chosen: list[Generation] = []
        least = 0
        for generation in queue:
            least += min(generation.unread, SMALLEST_PIECE)
            if chosen and least > budget:
                break
            chosen.append(generation)
        batch = []
        for index, generation in enumerate(sorted(chosen, key=_until_mark)):
            if count := min(_until_mark(generation), budget // (len(chosen) - index)):
                budget -= count
                batch.append(Work(generation, count, prefill=True))
                self._served(generation)
        return batch

    def _add_drafts(self, batch: list[Work], costs: Costs | None) -> None:
        backend = self._backend
        size, gained = sum(work.count for work in batch), float(len(batch))
        spare = min(backend.max_outputs - len(batch), backend.batch_size - size)
        for work in batch:
            generation = work.generation
            if not (generation.drafter and spare):
                continue
            try:
                most = min(spare, generation.room - 1)
                draft, gain = generation.drafter.draft(costs, size, gained, most)
            except Exception as error:
                self._fail(generation, error)
                continue
            # A landmark ends the draft, so that a checkpoint can be taken before it.
            cuts = (
                at for at, token in enumerate(draft) if token in generation.job.checkpoint_tokens
            )
            work.draft = draft[: next(cuts, None)]
            if work.draft:
                size, spare = size + len(work.draft), spare - len(work.draft)
                gained += gain
                self._served(generation)

    def _served(self, generation: Generation) -> None:
        self._turn += 1
        generation.turn = self._turn


def _decodes(generation: Generation) -> bool:
    """False also for a request that lost its state and has to be prefilled again."""
    return generation.passes > 0 and generation.unread <= MAX_DRAFT


def _until_mark(generation: Generation) -> int:
    """How many tokens can be prefilled before a pass has to end for a checkpoint."""
    ahead = (mark - generation.evaluated for mark in generation.checkpoint_positions)
    return min([generation.unread, *(distance for distance in ahead if distance > 0)])
