"""All of a turn but its calls: reasoning, the markers around text, frames, and how the turn ends."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from proxy.core.request import Message
from proxy.prompt.learning.markup import common_start, is_markup, markers
from proxy.prompt.learning.reasoning import ANSWER, ReasoningSpan, learn_reasoning
from proxy.prompt.learning.turns import Renderer, Turn
from proxy.prompt.probing import CALLS

CALLING = Message("assistant", calls=CALLS[:1])
_NAME, _LAST_VALUE = CALLS[0].name, CALLS[0].arguments["place"]


@dataclass(frozen=True)
class Layout:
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
        """What a parser would get of a turn's text."""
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


def learn_layout(renderer: Renderer, control_tokens: Collection[str]) -> Layout:
    answer = renderer.turn(Message("assistant", ANSWER))
    layout = Layout(learn_reasoning(renderer, answer), endings=(renderer.eos,))
    call = renderer.turn(CALLING)
    if not answer or not call:
        return layout
    before, _, after = answer.output.partition(ANSWER)
    if (opener := layout.without_opening(before)).strip():
        layout = replace(layout, text_openers=(opener,))
    layout = _after_reasoning(_without_shared_start(layout), call)
    layout = _after_text(layout, renderer, after, call)
    layout = _before_calls(layout, renderer, call)
    # Only a token can stop the model, so any other ending must be kept out of the answer.
    spelled = [stop for stop in layout.stops if control_tokens and stop not in control_tokens]
    return _with_frames(layout, spelled)


def _with_frames(layout: Layout, frames: Iterable[str]) -> Layout:
    return replace(
        layout, frames=tuple(dict.fromkeys([*layout.frames, *filter(is_markup, frames)]))
    )


def _without_shared_start(layout: Layout) -> Layout:
    """A marker that begins both reasoning and text begins every message, so it is a frame."""
    if not (layout.reasoning and layout.text_openers):
        return layout
    openers = (layout.reasoning.opener, layout.text_openers[0])
    thinks, speaks = map(markers, openers)
    if min(len(thinks), len(speaks)) < 2 or thinks[0] != speaks[0] or not is_markup(thinks[0]):
        return layout
    opener, text_opener = (text.partition(thinks[0])[2] for text in openers)
    span = replace(layout.reasoning, opener=opener)
    return _with_frames(replace(layout, reasoning=span, text_openers=(text_opener,)), thinks[:1])


def _call_opener(layout: Layout, call: Turn) -> str:
    return layout.without_opening(call.output.partition(_NAME)[0]).strip()


def _after_reasoning(layout: Layout, call: Turn) -> Layout:
    """Frames: what stands between the reasoning's closer and the next part's own opener."""
    span = layout.reasoning
    if not span:
        return layout
    following = _call_opener(layout, call) if span.before_call else "".join(layout.text_openers)
    onward = span.onward.strip()
    if span.before_call and (span.closer + span.onward).strip() == following:
        return replace(layout, reasoning=None)  # the call's opener is all that ends it
    if not onward.endswith(following.strip()):
        return layout
    frames = markers(onward.removesuffix(following.strip()))
    # Where messages have a header, the marker that ends one of them ends them all.
    return _with_frames(layout, [span.closer, *frames] if frames else [])


def _before_calls(layout: Layout, renderer: Renderer, call: Turn) -> Layout:
    """The markers around text that precedes a call, which may differ from an answer's."""
    turn = renderer.turn(replace(CALLING, content=ANSWER))
    before, _, after = layout.until_end(turn.output if turn else "").partition(ANSWER)
    gap, following = after.partition(_NAME)[0].strip(), _call_opener(layout, call)
    if _NAME not in after or not gap.endswith(following):
        return layout
    if layout.reasoning and layout.reasoning.closer in gap and layout.reasoning.opener in before:
        return layout  # the template writes this text as reasoning
    if (opener := layout.without_opening(before)).strip():
        layout = replace(layout, text_openers=(*layout.text_openers, opener))
    closing = [text for text in markers(gap.removesuffix(following)) if text != layout.call_lead]
    return _closing_text(layout, closing, opened=before)


def _closing_text(layout: Layout, closing: list[str], opened: str) -> Layout:
    if closing and any(opener.strip() in opened for opener in layout.text_openers):
        closers = tuple(dict.fromkeys([*layout.text_closers, closing[0]]))
        layout, closing = replace(layout, text_closers=closers), closing[1:]
    return _with_frames(layout, closing)


def _after_text(layout: Layout, renderer: Renderer, after: str, call: Turn) -> Layout:
    """The stop token, and the markers between an answer and it."""
    past = renderer.past_turn(Message("assistant", ANSWER))
    onward = past.output.partition(ANSWER)[2] if past else after
    if renderer.eos in after and renderer.eos not in onward and markers(onward):
        after = after.partition(renderer.eos)[0]  # it ends the whole conversation
    closing, ends = markers(after.partition(renderer.eos)[0]), renderer.eos in after
    shared = common_start(after, onward)[0]
    if shared and after[shared:].strip():
        # The template appends something to the last message, such as a generation prompt.
        known = [*markers(renderer.after_user())[:1], renderer.eos]
        kept = markers(after[:shared])
        stop = next((text for text in known if text in kept), kept[0])
        closing = closing if ends else kept[: kept.index(stop) + 1]
        if appended := after.partition(stop)[2].partition(renderer.eos)[0].strip():
            layout = replace(layout, endings=(*layout.endings, appended))
    stops = [] if ends else closing[-1:] or _next_roles(renderer, onward, call)
    closing = closing if ends else closing[:-1]
    inside = call.output.partition(_LAST_VALUE)[0]
    span = layout.reasoning
    used = [s for s in stops if s in inside or s in layout.frames or (span and s == span.closer)]
    stops = [stop for stop in stops if stop not in used and stop != renderer.eos]
    lead = next((stop for stop in used if inside.lstrip().startswith(stop)), "")
    layout = replace(layout, stops=tuple(stops), endings=(*layout.endings, *stops), call_lead=lead)
    return _with_frames(_closing_text(layout, closing, "".join(layout.text_openers)), used)


def _next_roles(renderer: Renderer, after_answer: str, call: Turn) -> list[str]:
    """Where no token ends a turn, the model stops on the one that begins the next message."""
    past = renderer.past_turn(CALLING)
    written = call.output.partition(_LAST_VALUE)[2].rstrip()
    after_call = past.output.partition(_LAST_VALUE)[2] if past else ""
    gaps = [after_answer]
    if after_call.startswith(written) and not written.endswith(tuple(markers(after_answer)[:1])):
        gaps.append(after_call.removeprefix(written))
    return list(dict.fromkeys(m for gap in gaps for m in markers(gap)[:1] if is_markup(m)))
