"""Finding the markers around reasoning.

Many templates never write past reasoning, so three sources of evidence are tried in turn.
"""

import re
from dataclasses import dataclass, replace

from proxy.core.request import Message
from proxy.prompt.template.learning.markup import common_start, is_markup, last_marker, markers
from proxy.prompt.template.learning.turns import Renderer, Turn
from proxy.prompt.template.probing import CALLS

REASONING, ANSWER = "probe-thought", "probe-answer"
_SPLIT_STRING = re.compile(
    r"""(?:split|partition)\(\s*(['"])(.{3,60}?)\1|(['"])([^'"\n]{3,60})\3\s+in\s"""
)
"""A string that a template splits on or looks for, as in `content.split('</think>')`."""
_MAX_TRIED = 20
"""How many such strings are tried as the closer."""


@dataclass(frozen=True)
class ReasoningSpan:
    opener: str
    closer: str
    after_closer: str = ""
    """What the template writes from the closer to the answer or the first call's name."""
    before_call: bool = False
    """Whether `after_closer` leads to a call."""


def learn_reasoning(renderer: Renderer, answer: Turn | None) -> ReasoningSpan | None:
    """`answer` is a rendered turn that has only text. None if the template shows no markers."""
    span = (
        _from_past_reasoning(renderer)
        or _from_thinking_switch(renderer)
        or _from_history_stripping(renderer, answer)
    )
    if span and answer and answer.prompt.rstrip().endswith(span.opener.strip()):
        if span.closer not in answer.output:
            return None  # what looked like an opener just ends every turn's header
    return span


def _from_past_reasoning(renderer: Renderer) -> ReasoningSpan | None:
    """From a message whose reasoning the template writes out."""
    quirks = renderer.quirks
    endings = (
        (Message("assistant", ANSWER, REASONING), ANSWER),
        (Message("assistant", "", REASONING, CALLS[:1]), CALLS[0].name),
    )
    for message, ending in endings:
        for field in dict.fromkeys(
            (quirks.reasoning, "reasoning_content", "thinking", "reasoning")
        ):
            if field != quirks.reasoning and field not in renderer.template.source:
                continue
            with_field = replace(renderer, quirks=replace(quirks, reasoning=field))
            turn = with_field.turn(message, quirks.thinking_on)
            before, _, after = (turn.output if turn else "").partition(REASONING)
            if not turn or ending not in after:
                continue
            gap = after.partition(ending)[0]
            opener = (
                before
                if before.strip()
                else last_marker(turn.generation_suffix) or last_marker(turn.prompt)
            )
            if opener and (closers := markers(gap)):
                after_closer = gap.partition(closers[0])[2]
                return ReasoningSpan(opener, closers[0], after_closer, bool(message.calls))
    return None


def _from_thinking_switch(renderer: Renderer) -> ReasoningSpan | None:
    """From the generation prompts with thinking on and off.

    Templates turn thinking off by writing an empty block, such as `<think></think>`, so the two
    prompts differ by just these markers.
    """
    quirks = renderer.quirks
    if not quirks.thinking_off:
        return None
    on, off = renderer.prompt(quirks.thinking_on), renderer.prompt(quirks.thinking_off)
    ends = common_start(on, off)
    added = markers(on[ends[0] :]) + markers(off[ends[1] :])
    if len(added) == 1 and off[ends[1] :].strip():
        added.insert(0, last_marker(on))
    if len(added) == 2 and ends[0] and all(map(is_markup, added)):
        return ReasoningSpan(added[0], added[1])
    return None


def _from_history_stripping(renderer: Renderer, answer: Turn | None) -> ReasoningSpan | None:
    """From the string at which the template cuts the reasoning off a past message's content.

    That string is the closer. The opener is taken from the generation prompt, or else it is the
    closer without its slash.
    """
    strings = (found[2] or found[4] for found in _SPLIT_STRING.finditer(renderer.template.source))
    candidates = dict.fromkeys(text.replace("\\n", "\n").strip() for text in strings)
    for closer in list(filter(is_markup, candidates))[:_MAX_TRIED]:
        turn = renderer.past_turn(Message("assistant", REASONING + closer + ANSWER))
        if turn and REASONING + closer not in turn.output:
            opened = renderer.turn(Message("assistant", ANSWER), renderer.quirks.thinking_on)
            generation_suffix = markers((opened or answer or turn).generation_suffix)
            openers = [*generation_suffix[:1], closer.replace("/", "", 1)]
            if opener := next((text for text in openers if text != closer), ""):
                return ReasoningSpan(opener, closer)
    return None
