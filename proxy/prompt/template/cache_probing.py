"""Finding what `--stable-prefix` and `--keep-reasoning` can do with a template.

A flag's function takes the quirks that `probing` found, and returns them with what the flag needs, or
None if the template does not allow it. A variable of the template's own is always preferred.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from itertools import chain, product
from os.path import commonprefix
from typing import Any

from proxy.core.errors import TemplateError
from proxy.core.request import Message, PastCall
from proxy.core.tools import Tool
from proxy.formats import Format
from proxy.prompt.render.renderer import RESERVED, render
from proxy.prompt.render.stable_prefix import Layout, find_layout
from proxy.prompt.template.probing import ANSWER, CALLS, FOLLOW_UP, RESULTS, SYSTEM, TOOLS, USER
from proxy.prompt.template.quirks import Quirks, ReasoningFrame, TurnShape
from proxy.prompt.template.sandbox import Template, TemplateLimitError

_NOW = datetime(2025, 1, 1)
_VALUES = (True, False, "all")
"""The values with which a template's variable may be set to keep reasoning, or to move the tools."""
_THINKING = "think|thought|reason"
_MAX_VARIABLES = 16
"""Bounds the probing of a template that reads very many."""

_THOUGHT = 'probe "thought"\nprobe-end'
"""The quotes and the line break show whether reasoning is printed as it is."""
_CALL = PastCall("call_probe_000003", "probe_called", {"place": "probe-third"})
_RESULT = Message("tool", "probe-result-2", call_id=_CALL.id)
_ROUND = (USER, Message("assistant", calls=CALLS[:1]), RESULTS[0])
_TASK = (
    USER,
    Message("assistant", "", "probe-thought-0", CALLS[:1]),
    RESULTS[0],
    Message("assistant", "probe-aside", "probe-thought-1", CALLS[1:]),
    RESULTS[1],
    replace(ANSWER, reasoning="probe-thought-2"),
)


class _Prober:
    """Renders probes with one template. It has no state that changes."""

    def __init__(self, template: Template, format: Format) -> None:
        self._template = template
        self._format = format

    def text(
        self,
        quirks: Quirks,
        messages: tuple[Message, ...],
        tools: tuple[Tool, ...] = TOOLS,
        now: datetime = _NOW,
        **more: Any,
    ) -> str:
        """The prompt with reasoning switched on, or "" if the template fails."""
        options = quirks.thinking_on | more
        try:
            return render(self._template, messages, tools, self._format, quirks, options, now)
        except TemplateLimitError:
            raise
        except TemplateError:
            return ""

    def with_each_variable(self, quirks: Quirks, topic: str) -> Iterator[Quirks]:
        """The quirks with one more variable set, in each way that leaves a plain question as it is.

        Its name must match `topic`, since another variable may have effects that no probe shows.
        """
        plain = self.text(quirks, (SYSTEM, USER), ())
        names = sorted(self._template.variables - {*RESERVED, *quirks.thinking_off})
        names = [name for name in names if re.search(topic, name, re.IGNORECASE)]
        for name, value in product(names[:_MAX_VARIABLES], _VALUES):
            changed = replace(quirks, variables=quirks.variables | {name: value})
            if self.text(changed, (SYSTEM, USER), ()) == plain:
                yield changed

    def layout(self, quirks: Quirks) -> Layout | None:
        return find_layout(lambda *arguments: self.text(quirks, *arguments), _NOW)

    def keeps_reasoning(self, quirks: Quirks) -> bool:
        """Whether a task's reasoning is all shown, once and in its place, when the next has begun."""
        words = "probe-thought-.|probe-first|probe-second|probe-answer"
        wanted = ["probe-thought-0", "probe-first", "probe-thought-1", "probe-second"]
        wanted += ["probe-thought-2", "probe-answer"]
        texts = (self.text(quirks, (*_TASK, FOLLOW_UP), tools) for tools in (TOOLS, ()))
        return all(re.findall(words, text) == wanted for text in texts)

    def ways_to_pass_reasoning(self, quirks: Quirks) -> Iterator[Quirks]:
        """In the template's own field, and then in the content.

        That needs a template which knows the format's markers, and writes none in a past turn.
        """
        yield (quirks := replace(quirks, keeps_reasoning=True))
        past = self.text(quirks, (USER, ANSWER, FOLLOW_UP)).partition(USER.content)[2]
        past = past.partition(FOLLOW_UP.content)[0]
        closers = self._format.reasoning.closers[:1]
        if any(closer in self._template.source and closer not in past for closer in closers):
            yield replace(quirks, reasoning="content")

    def framed(self, quirks: Quirks) -> Iterator[Quirks]:
        """The quirks with reasoning frames, if those leave a prompt in mid-task as it is."""
        framed = replace(quirks, reasoning_frames=self._frames(quirks))
        if self.text(framed, _TASK[:-1]) == self.text(quirks, _TASK[:-1]):
            yield framed

    def _frames(self, quirks: Quirks) -> tuple[ReasoningFrame, ...]:
        """A frame for each shape of turn, both after a question and after a result."""
        found: list[ReasoningFrame | None] = []
        for history in ((USER,), _ROUND):
            for text, thought in product(("", "probe-aside"), ("", _THOUGHT)):
                turn = Message("assistant", text, thought, (_CALL,))
                current = self.text(quirks, (*history, turn, _RESULT))
                past = self.text(quirks, (*history, turn, _RESULT, ANSWER, FOLLOW_UP))
                found.append(_frame(history[-1], turn, current, past))
            # An answer ends its task, so it is current only where it ends the conversation, as in
            # training. A template that omits its reasoning even there has the frame of an aside.
            answer = replace(ANSWER, reasoning=_THOUGHT)
            current = self.text(quirks, (*history, answer), add_generation_prompt=False)
            past = self.text(quirks, (*history, answer, FOLLOW_UP))
            like_aside = found[-1] and replace(found[-1], shape=TurnShape.of(answer))
            found.append(_frame(history[-1], answer, current, past) or like_aside)
        return tuple(dict.fromkeys(filter(None, found)))


def _frame(previous: Message, turn: Message, current: str, past: str) -> ReasoningFrame | None:
    """How two renderings differ between the `previous` message and the turn's text or call."""
    leads = []
    for text in (current, past):
        lead, found, _ = text.partition(previous.content)[2].partition(turn.content or _CALL.name)
        if not found:
            return None
        leads.append(lead)
    shared = commonprefix(leads)  # noqa: RUF071 - these are texts, not paths
    current, past = (lead.removeprefix(shared) for lead in leads)
    if current == past or turn.reasoning not in current:
        return None
    before, _, after = current.partition(_THOUGHT)
    return ReasoningFrame(TurnShape.of(turn), past, before, after)


def with_tools_first(template: Template, format: Format, quirks: Quirks) -> Quirks | None:
    quirks = replace(quirks, tools_first=True)
    prober = _Prober(template, format)
    if quirks.tools == "prompt":
        return quirks
    for candidate in chain([quirks], prober.with_each_variable(quirks, "tool")):
        if (layout := prober.layout(candidate)) and not layout.moves:
            return candidate
    return quirks if prober.layout(quirks) else None


def with_own_switch_set(template: Template, format: Format, quirks: Quirks) -> Quirks:
    """A model whose template has a variable that keeps old reasoning was trained to see it."""
    prober = _Prober(template, format)
    for plain in prober.ways_to_pass_reasoning(quirks):
        switched = prober.with_each_variable(plain, _THINKING)
        if found := next(filter(prober.keeps_reasoning, switched), None):
            # Where the reasoning stays anyway, the variable is about something else.
            return quirks if prober.keeps_reasoning(plain) else found
    return quirks


def with_reasoning_kept(template: Template, format: Format, quirks: Quirks) -> Quirks | None:
    prober = _Prober(template, format)
    for plain in prober.ways_to_pass_reasoning(quirks):
        ways = chain([plain], prober.with_each_variable(plain, _THINKING), prober.framed(plain))
        if found := next(filter(prober.keeps_reasoning, ways), None):
            return found
    return None
