"""The markers around reasoning. Many templates never write past reasoning, so there are three ways."""

import re
from dataclasses import dataclass, replace

from proxy.core.request import Message
from proxy.prompt.learning.markup import common_start, is_markup, markers
from proxy.prompt.learning.turns import Renderer, Turn
from proxy.prompt.probing import CALLS

THOUGHT, ANSWER = "probe-thought", "probe-answer"
_STRING = re.compile(
    r"""(?:split|partition)\(\s*(['"])(.{3,60}?)\1|(['"])([^'"\n]{3,60})\3\s+in\s"""
)
_MAX_TRIED = 20


@dataclass(frozen=True)
class ReasoningSpan:
    opener: str
    closer: str
    onward: str = ""
    """What the template writes from the closer to the answer or the first call's name."""
    before_call: bool = False
    """Whether `onward` leads to a call."""


def learn_reasoning(renderer: Renderer, answer: Turn | None) -> ReasoningSpan | None:
    """`answer` is a turn of plain text."""
    span = _written(renderer) or _switched(renderer) or _stripped(renderer, answer)
    if span and answer and answer.prompt.rstrip().endswith(span.opener.strip()):
        if span.closer not in answer.output:
            return None  # that opener is the end of every turn's header
    return span


def _written(renderer: Renderer) -> ReasoningSpan | None:
    """From a message whose reasoning the template writes out."""
    quirks = renderer.quirks
    endings = (
        (Message("assistant", ANSWER, THOUGHT), ANSWER),
        (Message("assistant", "", THOUGHT, CALLS[:1]), CALLS[0].name),
    )
    for message, ending in endings:
        for field in dict.fromkeys(
            (quirks.reasoning, "reasoning_content", "thinking", "reasoning")
        ):
            if field != quirks.reasoning and field not in renderer.template.source:
                continue
            with_field = replace(renderer, quirks=replace(quirks, reasoning=field))
            turn = with_field.turn(message, quirks.thinking_on)
            before, _, after = (turn.output if turn else "").partition(THOUGHT)
            if not turn or ending not in after:
                continue
            gap = after.partition(ending)[0]
            opener = before if before.strip() else _last(turn.unwritten) or _last(turn.prompt)
            if opener and (closers := markers(gap)):
                onward = gap.partition(closers[0])[2]
                return ReasoningSpan(opener, closers[0], onward, bool(message.calls))
    return None


def _switched(renderer: Renderer) -> ReasoningSpan | None:
    """From the generation prompts with thinking on and off: the second holds an empty block."""
    quirks = renderer.quirks
    if not quirks.thinking_on:
        return None
    on, off = renderer.prompt(quirks.thinking_on), renderer.prompt(quirks.thinking_off)
    ends = common_start(on, off)
    added = markers(on[ends[0] :]) + markers(off[ends[1] :])
    if len(added) == 1 and off[ends[1] :].strip():
        added.insert(0, _last(on))
    if len(added) == 2 and ends[0] and all(map(is_markup, added)):
        return ReasoningSpan(added[0], added[1])
    return None


def _stripped(renderer: Renderer, answer: Turn | None) -> ReasoningSpan | None:
    """From a string in the template at which it cuts the reasoning off a past message's text."""
    strings = (found[2] or found[4] for found in _STRING.finditer(renderer.template.source))
    candidates = dict.fromkeys(text.replace("\\n", "\n").strip() for text in strings)
    for closer in list(filter(is_markup, candidates))[:_MAX_TRIED]:
        turn = renderer.past_turn(Message("assistant", THOUGHT + closer + ANSWER))
        if turn and THOUGHT + closer not in turn.output:
            opened = renderer.turn(Message("assistant", ANSWER), renderer.quirks.thinking_on)
            unwritten = markers((opened or answer or turn).unwritten)
            openers = [*unwritten[:1], closer.replace("/", "", 1)]
            if opener := next((text for text in openers if text != closer), ""):
                return ReasoningSpan(opener, closer)
    return None


def _last(text: str) -> str:
    return "".join(markers(text)[-1:])
