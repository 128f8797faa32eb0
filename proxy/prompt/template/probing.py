"""Finding a template's quirks: render probes, and see which of their words appear.

For example, a template supports late system messages if the output for a conversation with one
holds "probe-late" between the words of its neighbours.

Last comes what `--stable-prefix` and `--keep-reasoning` can do with the template. For both, a variable
of the template's own is preferred to editing its output.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, product
from os.path import commonprefix
from typing import Any

from proxy.core.errors import TemplateError
from proxy.core.images import Image
from proxy.core.request import Message, PastCall
from proxy.core.tools import Tool
from proxy.formats import Format
from proxy.formats.rules import CallObject, Kind, Rule
from proxy.prompt.render.renderer import NO_GENERATION_PROMPT, RESERVED, Renderer
from proxy.prompt.render.stable_prefix import find_layout
from proxy.prompt.template.probes import (
    ANSWER,
    ASIDE,
    CALLING,
    CALLS,
    FOLLOW_UP,
    RESULTS,
    ROUND,
    SYSTEM,
    TALK,
    THOUGHT,
    TOOLS,
    USER,
    render_probe,
    text_between,
)
from proxy.prompt.template.quirks import EFFORT_VARIABLE, LEVELS, Quirks, ReasoningFrame, TurnShape
from proxy.prompt.template.sandbox import Template

_THINKING_ROUND = (USER, replace(CALLING, reasoning=THOUGHT), RESULTS[0])
_ROUND_WORDS = ["probe-first", "probe-result-0"]
"""The words that show that a round's call and its result are in a prompt."""
_IMAGE = Image("", 1, 1, "", b"", ())

_SWITCHES: tuple[tuple[str, Any, Any], ...] = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("reasoning", True, False),
    ("disable_reasoning", False, True),
    ("thinking_mode", "enabled", "disabled"),
    ("thinking_budget", -1, 0),
)
"""The variables with which templates switch reasoning, each with its values for on and off."""
_NO_EFFORT = ("no_think", "none")
"""The levels with which the others turn it off."""
_USUAL_LEVELS = {"low", "medium", "high"}
_NO_LEVEL = "probe-level"

_VALUES = (True, False, "all")
"""The values with which a template's variable may be set to keep reasoning, or to move the tools."""
_ABOUT_REASONING = "think|thought|reason"
_MAX_VARIABLES = 16
"""This bounds the probing of a template that reads very many variables."""

_QUOTED_THOUGHT = 'probe "thought"\nprobe-end'
"""The quotes and the line break show whether reasoning is printed as it is."""
_LATER_CALL = PastCall("call_probe_000003", "probe_called", {"place": "probe-third"})
_LATER_RESULT = Message("tool", "probe-result-2", call_id=_LATER_CALL.id)
_TASK = (
    USER,
    Message("assistant", "", "probe-thought-0", CALLS[:1]),
    RESULTS[0],
    Message("assistant", ASIDE, "probe-thought-1", CALLS[1:]),
    RESULTS[1],
    replace(ANSWER, reasoning="probe-thought-2"),
)


def probe(
    template: Template,
    format: Format,
    *,
    stable_prefix: bool = False,
    keep_reasoning: bool | None = False,
) -> Quirks:
    """The template's quirks. A flag that the template cannot follow leaves them as they are.

    With None for `keep_reasoning`, old reasoning is kept if the template has a variable for that.
    """
    renderer = _Prober(Renderer(template, format)).run()
    renderer = replace(renderer, options=renderer.quirks.thinking_on)
    if keep_reasoning is None:
        renderer = _with_own_switch_set(renderer)
    if stable_prefix:
        renderer = _with_tools_first(renderer) or renderer
    if keep_reasoning:
        renderer = _with_reasoning_kept(renderer) or renderer
    return renderer.quirks


class _Prober:
    """Finds out which messages a template accepts, and in which shape.

    Each probe is rendered with the quirks that earlier probes have adopted, so their order matters.
    A `change` is a set of values for fields of `Quirks`, and `{}` tries the quirks as they are.
    """

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._template = renderer.template
        self._format = renderer.format

    @property
    def _quirks(self) -> Quirks:
        return self._renderer.quirks

    def run(self) -> Renderer:
        self._probe_user_message()
        self._probe_conversation()
        self._probe_thinking_switch()
        self._probe_efforts()
        self._probe_calls()
        self._probe_flag("opens_without_user", (SYSTEM, *ROUND[1:]), _ROUND_WORDS)
        self._probe_flag("user_after_result", (*ROUND, FOLLOW_UP), _texts(RESULTS[0], FOLLOW_UP))
        self._probe_system_after_result()
        self._probe_images_in_results()
        return self._renderer

    def _probe_user_message(self) -> None:
        """Raises `TemplateError` if the template cannot show even one question."""
        question = [USER.content]
        for content in ({}, {"content_as_parts": True}):
            listed = content | {"tools_must_be_list": True}
            if self._adopt_first((USER,), question, content, listed, tools=()):
                return
            if self._adopt_first((USER,), question, content):
                return
        # If the template itself fails, this raises its error, which says more than ours.
        self._renderer.render((USER,), ())
        raise TemplateError("the chat template does not show the user's message")

    def _probe_conversation(self) -> None:
        """The roles that the template accepts where there are no calls, and where the tools go."""
        self._adopt_first(TALK, [ANSWER.content], {}, {"reasoning_required": True})
        self._probe_flag("system", (SYSTEM, *TALK), _texts(SYSTEM, *TALK))
        places = _candidates("tools", "variable", "system-field", "prompt")
        self._adopt_first((USER,), [TOOLS[0].description], *places)
        repeated = (USER, FOLLOW_UP, ANSWER, ANSWER, USER)
        self._probe_flag("repeated_roles", repeated, _texts(USER, FOLLOW_UP))
        late = (SYSTEM, USER, ANSWER, Message("system", "probe-late"), FOLLOW_UP)
        self._probe_flag("late_system", late, _texts(*late))

    def _probe_calls(self) -> None:
        self._adopt_first(ROUND, _ROUND_WORDS, *self._call_candidates())
        self._avoid_misspelled_calls()
        as_user = (USER, CALLING, Message("user", RESULTS[0].content))
        if self._render(ROUND) == self._render(as_user):
            # The model would take the result for something that the user said.
            self._adopt(native_results=False)
        both = (USER, Message("assistant", calls=CALLS), *RESULTS)
        self._probe_flag("parallel_calls", both, ["probe-first", "probe-second", *_texts(*RESULTS)])
        self._probe_reasoning_field()
        self._probe_text_with_calls()

    def _call_candidates(self) -> list[dict[str, Any]]:
        """The ways to pass a call and its result, from the template's own to plain text for both."""
        spellings = [
            {"null_content": null, "short_ids": short, "arguments_as_text": text}
            for text in (False, True)
            for null in (False, True)
            for short in (False, True)
        ]
        written = {"native_calls": False}
        # A template that prints any role it is given would show `tool`, which its model never saw.
        known = {"tool_call", "'tool'", '"tool"'}
        has_role = (
            any(word in self._template.source for word in known) or self._quirks.tools != "prompt"
        )
        return [
            *spellings,
            *(spelling | {"native_results": False} for spelling in spellings),
            *([written] if has_role else []),
            written | {"native_results": False},
        ]

    def _avoid_misspelled_calls(self) -> None:
        """A template that writes past calls wrongly would teach the model to write them that way.

        If it prints the arguments as a Python dict, it gets them as JSON text. If it garbles a
        Python call, for example by leaving out the quotes, we write the calls ourselves.
        """
        text, arguments = self._render(ROUND), CALLS[0].arguments
        if repr(arguments) in text:
            self._adopt_first(ROUND, [json.dumps(arguments)], {"arguments_as_text": True})
        has_object = any(isinstance(node, CallObject) for node in self._format.nodes(Rule("call")))
        if Kind.PYTHON_ARGUMENTS in self._format.kinds(Rule("call")) and not has_object:
            keywords = ",".join(f"{key}={value!r}" for key, value in arguments.items())
            if keywords not in "".join(text.replace('"', "'").split()):
                self._adopt_first(ROUND, _ROUND_WORDS, {"native_calls": False})

    def _probe_text_with_calls(self) -> None:
        """Finds how to pass the text of a message that also has calls.

        The best way shows the text before the call's result, and ends the prompt just as it ends
        without the text. Failing that, the first way that shows the text at all is adopted.
        """
        with_text = (USER, replace(CALLING, content=ASIDE, reasoning=THOUGHT), RESULTS[0])
        result = RESULTS[0].content
        ending = self._render(_THINKING_ROUND).partition(result)[2]
        # Where text has a frame of its own, a call written into the content would land inside it.
        styles = ("reasoning", "apart") if self._format.text.openers else ("written", "apart")
        changes = _candidates("text_with_calls", "content", *styles, "bridged")
        usable = []
        for change in changes:  # "spliced" may be inserted as the next one, below
            text = self._render(with_text, **change)
            continued = self._render((*with_text, ANSWER, FOLLOW_UP), **change)
            if continued and all(word in text for word in [ASIDE, *_ROUND_WORDS]):
                if _in_order([ASIDE, result], text) and text.partition(result)[2] == ending:
                    usable = [change]
                    break
                usable.append(change)
                if change is changes[0] and (opener := self._call_opener()):
                    changes.insert(1, {"text_with_calls": "spliced", "call_opener": opener})
        if usable:
            self._adopt(**usable[0])

    def _call_opener(self) -> str:
        """What the template writes from where an answer's text would begin up to a call's name or id."""
        answering, calling = (self._render((USER, turn)) for turn in (ANSWER, CALLING))
        head, answer, _ = answering.partition(ANSWER.content)
        if not answer or not calling.startswith(head):
            return ""
        return calling[len(head) :].partition(CALLS[0].name)[0].partition(CALLS[0].id)[0]

    def _probe_reasoning_field(self) -> None:
        """Finds the message field from which the template prints past reasoning."""
        fields = _candidates(
            "reasoning", "reasoning_content", "thinking", "reasoning", "parts", "blocks"
        )
        answering = (USER, replace(ANSWER, reasoning=THOUGHT))
        for messages, words in ((_THINKING_ROUND, _ROUND_WORDS), (answering, [ANSWER.content])):
            for change in fields:
                text = self._render_thinking(messages, **change)
                printed_as_data = re.search(f"""{THOUGHT}['"]""", text)
                if _in_order([THOUGHT, *words], text) and not printed_as_data:
                    self._adopt(**change)
                    return

    def _probe_system_after_result(self) -> None:
        """A system message in mid-task must leave the prompt up to the result as it was."""
        plain, followed = map(self._render_thinking, (_THINKING_ROUND, (*_THINKING_ROUND, SYSTEM)))
        head = plain.partition(RESULTS[0].content)[0]
        shown = followed.startswith(head) and SYSTEM.content in followed[len(head) :]
        self._adopt(system_after_result=shown and self._quirks.late_system)

    def _probe_images_in_results(self) -> None:
        """A model knows images in results only if its template writes a marker for each of them."""
        results = (replace(RESULTS[0], images=((0, _IMAGE),) * count) for count in (1, 2))
        one, two = (self._render((*ROUND[:2], result)) for result in results)
        printed_as_data = re.search(r"""['"]type['"]: ?['"]image""", two)
        is_marked = len("".join(two.split())) > len("".join(one.split())) and not printed_as_data
        # A result that becomes a user message has its images where they belong.
        self._adopt(images_in_results=is_marked or not self._quirks.native_results)

    def _probe_thinking_switch(self) -> None:
        """Adopts the first switch whose two values give different prompts."""
        for name, on, off in _SWITCHES:
            if self._adopt_switch(name, {name: on}, off):
                return

    def _probe_efforts(self) -> None:
        """Where there is no switch, the level serves as one, with "low" as the last resort."""
        name = next(filter(EFFORT_VARIABLE.fullmatch, sorted(self._template.variables)), None)
        if not name:
            return
        self._adopt(effort_variable=name, efforts=self._known_levels(name))
        for off, default in product((*_NO_EFFORT, "low"), ({}, {name: "high"})):
            if self._quirks.thinking_off or self._adopt_switch(name, default, off):
                return

    def _known_levels(self, name: str) -> tuple[str, ...]:
        """The levels of reasoning that the variable `name` takes, in ascending order.

        What a template does with a word that is no level shows which of three kinds it is:

        - It fails. Then it knows each level that it accepts.
        - It prints the word. Then it knows the three usual levels, and any other that it mentions.
        - It falls back on one prompt. Then it knows each level that gives another. That one prompt
          stands for the level that it mentions, or else for the usual ones, but never for the extremes.
        """

        def render(level: str) -> str:
            return self._render_question(self._quirks.thinking_on | {name: level})

        prompts = {level: text for level in LEVELS if (text := render(level))}
        mentioned, fallback = set(filter(self._mentions, LEVELS)), render(_NO_LEVEL)
        if _NO_LEVEL in fallback.lower():
            return tuple(level for level in prompts if level in _USUAL_LEVELS | mentioned)
        falling_back = {level for level, text in prompts.items() if text == fallback}
        unknown = falling_back - (falling_back & mentioned or _USUAL_LEVELS)
        return tuple(level for level in prompts if level not in unknown)

    def _adopt_switch(self, name: str, on: dict[str, Any], off: object) -> bool:
        # A template may print any word that it is given, so it must itself know the one for "off".
        is_known = not isinstance(off, str) or off in self._quirks.efforts
        if name in self._template.variables and (is_known or self._mentions(off)):
            texts = [self._render_question(options) for options in (on, {name: off})]
            if all(texts) and texts[0] != texts[1]:
                self._adopt(thinking_on=on, thinking_off={name: off})
                return True
        return False

    def _probe_flag(self, name: str, messages: tuple[Message, ...], words: list[str]) -> None:
        """Sets the quirk `name` to False unless the messages show all the words, in order."""
        if not self._adopt_first(messages, words, {}):
            self._adopt(**{name: False})

    def _adopt_first(
        self,
        messages: tuple[Message, ...],
        words: list[str],
        *changes: dict[str, Any],
        tools: tuple[Tool, ...] = TOOLS,
    ) -> bool:
        """Adopts the first change under which all the words appear in order. False if there is none."""
        for change in changes:
            if _in_order(
                words, render_probe(self._renderer.with_quirks(**change), messages, tools)
            ):
                self._adopt(**change)
                return True
        return False

    def _adopt(self, **change: Any) -> None:
        self._renderer = self._renderer.with_quirks(**change)

    def _render(self, messages: tuple[Message, ...], **change: Any) -> str:
        return render_probe(self._renderer.with_quirks(**change), messages)

    def _render_thinking(self, messages: tuple[Message, ...], **change: Any) -> str:
        renderer = self._renderer.with_quirks(**change)
        return render_probe(renderer, messages, options=self._quirks.thinking_on)

    def _render_question(self, options: dict[str, Any]) -> str:
        return render_probe(self._renderer, tools=(), options=options)

    def _mentions(self, word: object) -> bool:
        """Whether the template has the word in quotes."""
        return f"'{word}'" in self._template.source or f'"{word}"' in self._template.source


def _candidates(name: str, *values: Any) -> list[dict[str, Any]]:
    return [{name: value} for value in values]


def _texts(*messages: Message) -> list[str]:
    return [message.content for message in messages]


def _in_order(words: Iterable[str], text: str) -> bool:
    at = 0
    for word in words:
        at = text.find(word, at)
        if at < 0:
            return False
    return True


def _with_tools_first(renderer: Renderer) -> Renderer | None:
    renderer = renderer.with_quirks(tools_first=True)
    if renderer.quirks.tools == "prompt":
        return renderer
    for candidate in chain([renderer], _with_each_variable(renderer, "tool")):
        if (layout := find_layout(candidate)) and not layout.moves:
            return candidate
    return renderer if find_layout(renderer) else None


def _with_own_switch_set(renderer: Renderer) -> Renderer:
    """A model whose template has a variable that keeps old reasoning was trained to see it."""
    for plain in _ways_to_pass_reasoning(renderer):
        switched = _with_each_variable(plain, _ABOUT_REASONING)
        if found := next(filter(_keeps_reasoning, switched), None):
            # Where the reasoning stays anyway, the variable is about something else.
            return renderer if _keeps_reasoning(plain) else found
    return renderer


def _with_reasoning_kept(renderer: Renderer) -> Renderer | None:
    for plain in _ways_to_pass_reasoning(renderer):
        ways = chain([plain], _with_each_variable(plain, _ABOUT_REASONING), _with_frames(plain))
        if found := next(filter(_keeps_reasoning, ways), None):
            return found
    return None


def _with_each_variable(renderer: Renderer, topic: str) -> Iterator[Renderer]:
    """The renderer with one more variable set, in each way that leaves a plain question as it is.

    Its name must match `topic`, since another variable may have effects that no probe shows.
    """
    quirks, plain = renderer.quirks, render_probe(renderer, (SYSTEM, USER), ())
    names = sorted(renderer.template.variables - {*RESERVED, *quirks.thinking_off})
    names = [name for name in names if re.search(topic, name, re.IGNORECASE)]
    for name, value in product(names[:_MAX_VARIABLES], _VALUES):
        changed = renderer.with_quirks(variables=quirks.variables | {name: value})
        if render_probe(changed, (SYSTEM, USER), ()) == plain:
            yield changed


def _keeps_reasoning(renderer: Renderer) -> bool:
    """Whether a task's reasoning is all shown, once and in its place, when the next has begun."""
    words = "probe-thought-.|probe-first|probe-second|probe-answer"
    wanted = ["probe-thought-0", "probe-first", "probe-thought-1", "probe-second"]
    wanted += ["probe-thought-2", "probe-answer"]
    texts = (render_probe(renderer, (*_TASK, FOLLOW_UP), tools) for tools in (TOOLS, ()))
    return all(re.findall(words, text) == wanted for text in texts)


def _ways_to_pass_reasoning(renderer: Renderer) -> Iterator[Renderer]:
    """Old reasoning is tried in the template's own field, and then in the content.

    The second needs a template which knows the format's markers, and writes none in a past turn.
    """
    yield (renderer := renderer.with_quirks(keeps_reasoning=True))
    past = text_between(render_probe(renderer, TALK), USER.content, FOLLOW_UP.content)
    closers = renderer.format.reasoning.closers[:1]
    if any(closer in renderer.template.source and closer not in past for closer in closers):
        yield renderer.with_quirks(reasoning="content")


def _with_frames(renderer: Renderer) -> Iterator[Renderer]:
    """The renderer with reasoning frames, if those leave a prompt in mid-task as it is."""
    framed = renderer.with_quirks(reasoning_frames=_frames(renderer))
    if render_probe(framed, _TASK[:-1]) == render_probe(renderer, _TASK[:-1]):
        yield framed


def _frames(renderer: Renderer) -> tuple[ReasoningFrame, ...]:
    """A frame for each shape of turn, both after a question and after a result."""
    found: list[ReasoningFrame | None] = []
    for history in ((USER,), ROUND):
        for text, thought in product(("", ASIDE), ("", _QUOTED_THOUGHT)):
            turn = Message("assistant", text, thought, (_LATER_CALL,))
            current = render_probe(renderer, (*history, turn, _LATER_RESULT))
            past = render_probe(renderer, (*history, turn, _LATER_RESULT, ANSWER, FOLLOW_UP))
            found.append(_frame(history[-1], turn, current, past))
        # An answer ends its task, so it is current only where it ends the conversation, as in
        # training. A template that omits its reasoning even there has the frame of an aside.
        answer = replace(ANSWER, reasoning=_QUOTED_THOUGHT)
        current = render_probe(renderer, (*history, answer), TOOLS, NO_GENERATION_PROMPT)
        past = render_probe(renderer, (*history, answer, FOLLOW_UP))
        like_aside = found[-1] and replace(found[-1], shape=TurnShape.of(answer))
        found.append(_frame(history[-1], answer, current, past) or like_aside)
    return tuple(dict.fromkeys(filter(None, found)))


def _frame(previous: Message, turn: Message, current: str, past: str) -> ReasoningFrame | None:
    """How two renderings differ between the `previous` message and the turn's text or call."""
    leads = []
    for text in (current, past):
        lead, found, _ = text.partition(previous.content)[2].partition(
            turn.content or _LATER_CALL.name
        )
        if not found:
            return None
        leads.append(lead)
    shared = commonprefix(leads)  # noqa: RUF071 - these are texts, not paths
    current, past = (lead.removeprefix(shared) for lead in leads)
    if current == past or turn.reasoning not in current:
        return None
    before, _, after = current.partition(_QUOTED_THOUGHT)
    return ReasoningFrame(TurnShape.of(turn), past, before, after)
