"""Where to take checkpoints in a prompt, and which to give up, for a state that cannot be truncated.

Such a model can reuse a cached prefix only up to a checkpoint, so checkpoints go where a later
prompt is likely to diverge from this one.
"""

from bisect import bisect
from collections.abc import Collection
from itertools import pairwise

import numpy as np

from proxy.drivers import Job
from proxy.drivers.llama.cache.slots import MIN_SHARED_PREFIX
from proxy.drivers.llama.vision.image_tokens import before_chunk, chunks_in

_SPACING = 2048
"""A long history or message gets a checkpoint in this many tokens, or in a batch if that is more."""
_MESSAGE_TAIL = 8
"""The most tokens that a template usually writes between a message's text and its end."""
_RAW_TAIL = 4
"""A prompt without messages gets a checkpoint this far before its end, in case the end changes."""


def checkpoint_positions(
    job: Job, stops: frozenset[int], batch_size: int, diverged_at: int = 0
) -> set[int]:
    """The prompt lengths at which to take one. This prompt left an earlier one at `diverged_at`."""
    tokens = job.tokens
    values = np.asarray(tokens, np.int32)
    ends = (np.flatnonzero(np.isin(values, list(stops | job.message_ends))) + 1).tolist()

    # Another conversation shares the system prompt, which some templates spread over two messages.
    # A retry or an edit changes the last messages.
    positions = {*(job.branch_points or ends[:2]), *ends[-2:], len(tokens)}
    if not ends:
        positions.add(len(tokens) - _RAW_TAIL)

    positions |= _at_intervals(positions, ends, max(_SPACING, batch_size))

    # Where one prompt has diverged, the next may too, as at a date in the system prompt.
    if diverged_at >= MIN_SHARED_PREFIX:
        positions.add(diverged_at)

    # Another question may follow the same image. A pass ends there in any case.
    if job.images:
        positions.add(chunks_in(tokens)[-1].stop)

    # A note may be added to the text of a recent message, which is a little before its end.
    insertion_points = np.flatnonzero(np.isin(values, list(job.checkpoint_tokens))).tolist()
    positions.update(at - _MESSAGE_TAIL for at in insertion_points[-2:])
    return {before_chunk(tokens, min(at, len(tokens))) for at in positions}


def those_that_pay(positions: set[int], cached: int, min_gain: int) -> set[int]:
    """A pass has to end at each checkpoint, which pays only if that can save `min_gain` tokens.

    Of several that lie close together the first is kept, since it serves every prompt that the others
    would. The last costs nothing, as the prompt's last pass ends there in any case.
    """
    kept = [cached]
    for at in sorted(positions):
        if at - kept[-1] >= max(min_gain, 1):
            kept.append(at)
    return {*kept[1:], max(positions)}


def _at_intervals(positions: set[int], ends: list[int], stretch: int) -> set[int]:
    """Further positions, so that no two are more than `stretch` tokens apart.

    A pass has to end at each checkpoint, so they are as few as that allows. Each is at the end of a
    message if one lies in the second half of its stretch.
    """
    found = set()
    for at, following in pairwise(sorted({0, *positions})):
        while following - at > stretch:
            end = ends[index - 1] if (index := bisect(ends, at + stretch)) else 0
            at = end if end > at + stretch // 2 else at + stretch
            found.add(at)
    return found


def serving(positions: Collection[int], branch_points: Collection[int]) -> set[int]:
    """The checkpoints that these branches would start from, which may lie a little before them."""
    ordered = sorted(positions)
    return {ordered[index - 1] for at in branch_points if (index := bisect(ordered, at))}


def by_usefulness(positions: Collection[int], branch_points: Collection[int]) -> list[int]:
    """The checkpoints of one conversation, with the one to give up first at the end."""
    left, given_up = set(positions), []
    while left:
        given_up.append(_least_useful(left, branch_points))
        left.remove(given_up[-1])
    return given_up[::-1]


def _least_useful(positions: Collection[int], branch_points: Collection[int]) -> int:
    """The one whose loss costs the fewest tokens.

    The last two go last, since the next request of the conversation needs them. Before them go
    the two that precede them, and those at branch points. Without any branch points the first
    counts as one, since other conversations are the likeliest to share it.
    """
    ordered = sorted(positions)

    def worth(index: int) -> tuple[int, int]:
        at, before = ordered[index], ordered[index - 1] if index else 0
        if index >= len(ordered) - 2:
            return 2, at
        if at in branch_points or index >= len(ordered) - 4 or not (index or branch_points):
            return 1, at - before
        return 0, ordered[index + 1] - before

    return ordered[min(range(len(ordered)), key=worth)]
