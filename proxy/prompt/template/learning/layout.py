"""Everything in a turn but its calls: reasoning, the markers around text, frames, and the ending.

A frame is a marker between the messages of one turn, such as a repeated role header.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from proxy.core.request import Message
from proxy.prompt.template.learning.markup import common_start, is_markup, last_marker, markers
from proxy.prompt.template.learning.turns import RenderedTurn, TurnRenderer
from proxy.prompt.template.probes import ANSWER, CALLING, CALLS, THOUGHT

_NAME, _LAST_VALUE = CALLS[0].name, CALLS[0].arguments["place"]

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


@dataclass(frozen=True)
class TurnLayout:
    """The markers that were found around a turn's parts. Each step of learning returns a fuller copy."""

    reasoning: ReasoningSpan | None = None
    text_openers: tuple[str, ...] = ()
    text_closers: tuple[str, ...] = ()
    frames: tuple[str, ...] = ()
    stops: tuple[str, ...] = ()
    endings: tuple[str, ...] = ()
    """The texts at which a rendered turn ends: its stops, and what the template appends to it."""
    call_lead: str = ""
    """A frame that ends every answer, and that also begins the calls' opener."""

    def until_end(self, output: str, stops: Iterable[str] = ()) -> str:
        """The part of a rendered turn that a parser would get, since generation stops at an ending."""
        for ending in (*self.endings, *stops):
            output = output.partition(ending)[0]
        return output

    def without_opening(self, output: str) -> str:
        """The text after the frames and the empty blocks with which a turn begins."""
        span = (self.reasoning.opener, self.reasoning.closer) if self.reasoning else ()
        known = [text.strip() for text in (*span, *self.text_openers, *self.text_closers)]
        known = sorted([*known, *self.frames], key=len, reverse=True)
        while marker := next((text for text in known if output.lstrip().startswith(text)), ""):
            output = output.lstrip().removeprefix(marker)
        return output

    def block(self, output: str) -> str:
        """The calls alone, from a turn that holds nothing else."""
        text = self.until_end(output).rstrip()
        if not (self.call_lead and text.lstrip().startswith(self.call_lead)):
            text = self.without_opening(text)
        closers = (frame for frame in self.frames if frame not in self.text_closers)
        for frame in reversed(list(closers)):
            text = text.removesuffix(frame).rstrip()
        return text


def learn_layout(renderer: TurnRenderer, control_tokens: Collection[str]) -> TurnLayout:
    """Compares a rendered answer with a rendered call. `control_tokens` is empty if they are unknown."""
    answer = renderer.turn(ANSWER)
    layout = TurnLayout(_learn_reasoning(renderer, answer), endings=(renderer.eos,))
    call = renderer.turn(CALLING)
    if not answer or not call:
        return layout
    before, _, after = answer.output.partition(ANSWER.content)
    if (opener := layout.without_opening(before)).strip():
        layout = replace(layout, text_openers=(opener,))
    layout = _with_frames_after_reasoning(_with_shared_start_as_frame(layout), call)
    layout = _with_turn_ending(layout, renderer, after, call)
    layout = _with_text_before_calls(layout, renderer, call)
    # Only a control token can stop the model. Any other stop also becomes a frame, so that the
    # parser drops it from the answer.
    not_tokens = [stop for stop in layout.stops if control_tokens and stop not in control_tokens]
    return _with_frames(layout, not_tokens)


def _with_frames(layout: TurnLayout, frames: Iterable[str]) -> TurnLayout:
    return replace(
        layout, frames=tuple(dict.fromkeys([*layout.frames, *filter(is_markup, frames)]))
    )


def _with_shared_start_as_frame(layout: TurnLayout) -> TurnLayout:
    """A marker that begins both reasoning and text begins every message, so it is a frame."""
    if not (layout.reasoning and layout.text_openers):
        return layout
    openers = (layout.reasoning.opener, layout.text_openers[0])
    of_reasoning, of_text = map(markers, openers)
    if min(len(of_reasoning), len(of_text)) < 2:
        return layout
    first = of_reasoning[0]
    if first != of_text[0] or not is_markup(first):
        return layout
    opener, text_opener = (text.partition(first)[2] for text in openers)
    span = replace(layout.reasoning, opener=opener)
    return _with_frames(replace(layout, reasoning=span, text_openers=(text_opener,)), [first])


def _call_opener(layout: TurnLayout, call: RenderedTurn) -> str:
    return layout.without_opening(call.output.partition(_NAME)[0]).strip()


def _with_frames_after_reasoning(layout: TurnLayout, call: RenderedTurn) -> TurnLayout:
    """Whatever stands between the reasoning's closer and the next part's own opener is a frame."""
    span = layout.reasoning
    if not span:
        return layout
    following = _call_opener(layout, call) if span.before_call else "".join(layout.text_openers)
    gap = span.after_closer.strip()
    if span.before_call and (span.closer + span.after_closer).strip() == following:
        return replace(layout, reasoning=None)  # its supposed closer is just the call's opener
    if not gap.endswith(following.strip()):
        return layout
    frames = markers(gap.removesuffix(following.strip()))
    # Markers in this gap are a message header. The closer then ends every kind of message, and not
    # only reasoning, so it is a frame too.
    return _with_frames(layout, [span.closer, *frames] if frames else [])


def _with_text_before_calls(
    layout: TurnLayout, renderer: TurnRenderer, call: RenderedTurn
) -> TurnLayout:
    """Adds the markers around text that precedes a call, which may differ from an answer's."""
    turn = renderer.turn(replace(CALLING, content=ANSWER.content))
    before, _, after = layout.until_end(turn.output if turn else "").partition(ANSWER.content)
    gap, following = after.partition(_NAME)[0].strip(), _call_opener(layout, call)
    if _NAME not in after or not gap.endswith(following):
        return layout
    if layout.reasoning and layout.reasoning.closer in gap and layout.reasoning.opener in before:
        return layout  # the template writes this text as reasoning
    if (opener := layout.without_opening(before)).strip():
        layout = replace(layout, text_openers=(*layout.text_openers, opener))
    closing = [text for text in markers(gap.removesuffix(following)) if text != layout.call_lead]
    return _with_text_closer(layout, closing, opened=before)


def _with_text_closer(layout: TurnLayout, closing: list[str], opened: str) -> TurnLayout:
    """The first of `closing` is a text closer if a text opener is in `opened`. The rest are frames."""
    if closing and any(opener.strip() in opened for opener in layout.text_openers):
        closers = tuple(dict.fromkeys([*layout.text_closers, closing[0]]))
        layout, closing = replace(layout, text_closers=closers), closing[1:]
    return _with_frames(layout, closing)


def _with_turn_ending(
    layout: TurnLayout, renderer: TurnRenderer, after: str, call: RenderedTurn
) -> TurnLayout:
    """Adds the stop token, and the markers between an answer and it.

    `after` is what the template writes after an answer that is the last message.
    """
    past = renderer.past_turn(ANSWER)
    after_past = past.output.partition(ANSWER.content)[2] if past else after
    if renderer.eos in after and renderer.eos not in after_past and markers(after_past):
        after = after.partition(renderer.eos)[0]  # this EOS ends the conversation, and not a turn
    closing, ends_with_eos = markers(after.partition(renderer.eos)[0]), renderer.eos in after
    shared = common_start(after, after_past)[0]
    if shared and after[shared:].strip():
        # The template appends something to the last message, such as a generation prompt.
        known = [*markers(renderer.after_user())[:1], renderer.eos]
        kept = markers(after[:shared])
        stop = next((text for text in known if text in kept), kept[0])
        closing = closing if ends_with_eos else kept[: kept.index(stop) + 1]
        if appended := after.partition(stop)[2].partition(renderer.eos)[0].strip():
            layout = replace(layout, endings=(*layout.endings, appended))
    if ends_with_eos:
        return _with_stops(layout, [], closing, renderer.eos, call)
    candidates = closing[-1:] or _next_role_markers(renderer, after_past, call)
    return _with_stops(layout, candidates, closing[:-1], renderer.eos, call)


def _with_stops(
    layout: TurnLayout, candidates: list[str], closing: list[str], eos: str, call: RenderedTurn
) -> TurnLayout:
    """Adds the candidates as stops, and the `closing` markers that stand before them.

    A candidate that also occurs within a turn would stop the model too early, so it becomes a frame.
    """
    inside, span = call.output.partition(_LAST_VALUE)[0], layout.reasoning
    within_turn = [
        text
        for text in candidates
        if text in inside or text in layout.frames or (span and text == span.closer)
    ]
    stops = [text for text in candidates if text not in within_turn and text != eos]
    lead = next((text for text in within_turn if inside.lstrip().startswith(text)), "")
    layout = replace(layout, stops=tuple(stops), endings=(*layout.endings, *stops), call_lead=lead)
    layout = _with_text_closer(layout, closing, "".join(layout.text_openers))
    return _with_frames(layout, within_turn)


def _next_role_markers(renderer: TurnRenderer, after_answer: str, call: RenderedTurn) -> list[str]:
    """Where no token ends a turn, the model stops on the one that begins the next message."""
    past = renderer.past_turn(CALLING)
    written = call.output.partition(_LAST_VALUE)[2].rstrip()
    after_call = past.output.partition(_LAST_VALUE)[2] if past else ""
    gaps = [after_answer]
    if after_call.startswith(written) and not written.endswith(tuple(markers(after_answer)[:1])):
        gaps.append(after_call.removeprefix(written))
    return list(dict.fromkeys(m for gap in gaps for m in markers(gap)[:1] if is_markup(m)))


def _learn_reasoning(renderer: TurnRenderer, answer: RenderedTurn | None) -> ReasoningSpan | None:
    """The markers around reasoning, if there are any. `answer` is a turn that has only text.

    Many templates never write past reasoning, so three sources of evidence are tried in turn.
    """
    span = (
        _from_past_reasoning(renderer)
        or _from_thinking_switch(renderer)
        or _from_history_stripping(renderer, answer)
    )
    if span and answer and answer.prompt.rstrip().endswith(span.opener.strip()):
        if span.closer not in answer.output:
            return None  # what looked like an opener just ends every turn's header
    return span


def _from_past_reasoning(renderer: TurnRenderer) -> ReasoningSpan | None:
    """From a message whose reasoning the template writes out."""
    quirks = renderer.quirks
    endings = (
        (replace(ANSWER, reasoning=THOUGHT), ANSWER.content),
        (replace(CALLING, reasoning=THOUGHT), CALLS[0].name),
    )
    for message, ending in endings:
        for field in dict.fromkeys(
            (quirks.reasoning, "reasoning_content", "thinking", "reasoning")
        ):
            if field != quirks.reasoning and field not in renderer.template.source:
                continue
            turn = renderer.with_quirks(reasoning=field).turn(message, quirks.thinking_on)
            before, _, after = (turn.output if turn else "").partition(THOUGHT)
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


def _from_thinking_switch(renderer: TurnRenderer) -> ReasoningSpan | None:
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


def _from_history_stripping(
    renderer: TurnRenderer, answer: RenderedTurn | None
) -> ReasoningSpan | None:
    """From the string at which the template cuts the reasoning off a past message's content.

    That string is the closer. The opener is taken from the generation prompt, or else it is the
    closer without its slash.
    """
    strings = (found[2] or found[4] for found in _SPLIT_STRING.finditer(renderer.template.source))
    candidates = dict.fromkeys(text.replace("\\n", "\n").strip() for text in strings)
    for closer in list(filter(is_markup, candidates))[:_MAX_TRIED]:
        turn = renderer.past_turn(Message("assistant", THOUGHT + closer + ANSWER.content))
        if turn and THOUGHT + closer not in turn.output:
            opened = renderer.turn(ANSWER, renderer.quirks.thinking_on)
            generation_suffix = markers((opened or answer or turn).generation_suffix)
            openers = [*generation_suffix[:1], closer.replace("/", "", 1)]
            if opener := next((text for text in openers if text != closer), ""):
                return ReasoningSpan(opener, closer)
    return None
