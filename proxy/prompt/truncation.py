"""Leaving out a conversation's oldest messages, for a request that asks for that.

System messages and the user's last message always stay. Before that message, the history is cut where
the user speaks. After it, as in an agent's long task, it is cut where the model does, so that no call
is parted from its result.

A new cut changes the prompt from its start, so that all of it is prefilled again. The cut therefore
moves in large steps, and then stays where it is for the next requests.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from proxy.core.events import Repair, RepairKind
from proxy.core.request import Request


def truncated(request: Request, fits: Callable[[Request], bool]) -> Request:
    """`request`, which does not fit, cut so that it does. If no cut is enough, it has the largest."""
    roles = [message.role for message in request.messages]
    task = max((at for at, role in enumerate(roles) if role == "user"), default=-1)
    starts = [
        at for at, role in enumerate(roles) if role == ("user" if at <= task else "assistant")
    ]

    def from_start(index: int) -> Request:
        kept = tuple(
            message
            for at, message in enumerate(request.messages)
            if at >= starts[index] or at == task or message.role == "system"
        )
        detail = f"the oldest messages were left out to fit the context: {len(roles) - len(kept)}"
        report = [Repair(RepairKind.TRUNCATED_INPUT, detail)] * (len(kept) < len(roles))
        return replace(request, messages=kept, notes=(*request.notes, *report))

    if not starts:
        return request
    last = len(starts) - 1
    least = bisect_left(range(last), True, key=lambda index: fits(from_start(index)))
    # With room for 20 turns, the step is 8: the cut is before turn 8, then before 16, and so on.
    step = 1 << max(((len(starts) - least) // 2).bit_length() - 1, 0)
    return from_start(least + -least % step)
