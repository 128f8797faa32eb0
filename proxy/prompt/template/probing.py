"""Finding a template's quirks: render small conversations, and see which of their words appear.

For example, a template supports late system messages if the output for a conversation with one
holds "probe-late" between the words of its neighbours.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from typing import Any

from proxy.core.errors import TemplateError
from proxy.core.images import Image
from proxy.core.request import Message, PastCall
from proxy.core.tools import Tool
from proxy.formats import Format
from proxy.formats.rules import CallObject, Kind, Rule
from proxy.prompt.render.renderer import render
from proxy.prompt.template.efforts import EFFORT_VARIABLE, known_levels, mentions
from proxy.prompt.template.quirks import Quirks
from proxy.prompt.template.sandbox import Template, TemplateLimitError

_PARAMETERS = {
    "type": "object",
    "properties": {
        "place": {"type": "string", "description": "Where."},
        "count": {"type": "integer", "description": "How many."},
    },
    "required": ["place"],
}
TOOLS = (Tool("probe_tool", "probe-description", _PARAMETERS),)
CALLS = (
    PastCall("call_probe_000001", "probe_tool", {"count": 7, "place": "probe-first"}),
    PastCall("call_probe_000002", "probe_tool", {"count": 8, "place": "probe-second"}),
)
USER = Message("user", "probe-question")
RESULTS = tuple(Message("tool", f"probe-result-{i}", call_id=c.id) for i, c in enumerate(CALLS))
SYSTEM = Message("system", "probe-system")
ANSWER = Message("assistant", "probe-answer")
FOLLOW_UP = Message("user", "probe-again")

_CALLING = Message("assistant", calls=CALLS[:1])
_ROUND = (USER, _CALLING, RESULTS[0])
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


def probe(template: Template, format: Format) -> Quirks:
    return _Prober(template, format).run()


class _Prober:
    """Owns the quirks found so far for one template. It is used once, by the thread that made it.

    Each probe is rendered with the quirks that earlier probes have adopted, so their order matters.
    A `change` is a set of values for fields of `Quirks`, and `{}` tries the quirks as they are.
    """

    def __init__(self, template: Template, format: Format) -> None:
        self._template = template
        self._format = format
        self._quirks = Quirks()

    def run(self) -> Quirks:
        self._probe_user_message()
        self._probe_conversation()
        self._probe_thinking_switch()
        self._probe_efforts()
        self._probe_calls()
        without_user = (SYSTEM, *_ROUND[1:])
        self._probe_flag("opens_without_user", without_user, ["probe-first", "probe-result-0"])
        followed = (*_ROUND, FOLLOW_UP)
        self._probe_flag("user_after_result", followed, ["probe-result-0", "probe-again"])
        self._probe_system_after_result()
        self._probe_images_in_results()
        return self._quirks

    def _probe_user_message(self) -> None:
        """Raises `TemplateError` if the template cannot show even one question."""
        question = ["probe-question"]
        for content in ({}, {"content_as_parts": True}):
            listed = content | {"tools_must_be_list": True}
            if self._adopt_first((USER,), question, content, listed, tools=()):
                return
            if self._adopt_first((USER,), question, content):
                return
        # If the template itself fails, this raises its error, which says more than ours.
        render(self._template, (USER,), (), self._format, self._quirks)
        raise TemplateError("the chat template does not show the user's message")

    def _probe_conversation(self) -> None:
        """The roles that it accepts in a conversation without calls, and where the tools go."""
        talk = (USER, ANSWER, FOLLOW_UP)
        self._adopt_first(talk, ["probe-answer"], {}, {"reasoning_required": True})
        self._probe_flag("system", (SYSTEM, *talk), _texts(SYSTEM, *talk))
        places = _candidates("tools", "variable", "system-field", "prompt")
        self._adopt_first((USER,), ["probe-description"], *places)
        repeated = (USER, FOLLOW_UP, ANSWER, ANSWER, USER)
        self._probe_flag("repeated_roles", repeated, _texts(USER, FOLLOW_UP))
        late = (SYSTEM, USER, ANSWER, Message("system", "probe-late"), FOLLOW_UP)
        self._probe_flag("late_system", late, _texts(*late))

    def _probe_calls(self) -> None:
        shown = ["probe-first", "probe-result-0"]
        self._adopt_first(_ROUND, shown, *self._call_candidates())
        self._avoid_misspelled_calls(shown)
        as_user = (USER, _CALLING, Message("user", RESULTS[0].content))
        if self._render(_ROUND, {}) == self._render(as_user, {}):
            # The model would take the result for something that the user said.
            self._quirks = replace(self._quirks, native_results=False)
        both = (USER, Message("assistant", calls=CALLS), *RESULTS)
        self._probe_flag("parallel_calls", both, ["probe-first", "probe-second", *_texts(*RESULTS)])
        self._probe_reasoning_field(shown)
        self._probe_text_with_calls(shown)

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

    def _avoid_misspelled_calls(self, shown: list[str]) -> None:
        """A template that writes past calls wrongly would teach the model to write them that way.

        If it prints the arguments as a Python dict, it gets them as JSON text. If it garbles a
        Python call, for example by leaving out the quotes, we write the calls ourselves.
        """
        text, arguments = self._render(_ROUND, {}) or "", CALLS[0].arguments
        if repr(arguments) in text:
            self._adopt_first(_ROUND, [json.dumps(arguments)], {"arguments_as_text": True})
        has_object = any(isinstance(node, CallObject) for node in self._format.nodes(Rule("call")))
        if Kind.PYTHON_ARGUMENTS in self._format.kinds(Rule("call")) and not has_object:
            keywords = ",".join(f"{key}={value!r}" for key, value in arguments.items())
            if keywords not in "".join(text.replace('"', "'").split()):
                self._adopt_first(_ROUND, shown, {"native_calls": False})

    def _probe_text_with_calls(self, shown: list[str]) -> None:
        """Finds how to pass the text of a message that also has calls.

        The best way shows the text before the call's result, and ends the prompt just as it ends
        without the text. Failing that, the first way that shows the text at all is adopted.
        """
        without_text = (USER, replace(_CALLING, reasoning="probe-thought"), RESULTS[0])
        with_text = (USER, replace(without_text[1], content="probe-aside"), RESULTS[0])
        result = RESULTS[0].content
        ending = (self._render(without_text, {}) or "").partition(result)[2]
        # Where text has a frame of its own, a call written into the content would land inside it.
        styles = ("reasoning", "apart") if self._format.text.openers else ("written", "apart")
        changes = _candidates("text_with_calls", "content", *styles, "bridged")
        usable = []
        for change in changes:  # "spliced" may be inserted as the next one, below
            text = self._render(with_text, change) or ""
            can_continue = self._render((*with_text, ANSWER, FOLLOW_UP), change) is not None
            if can_continue and all(word in text for word in ["probe-aside", *shown]):
                if _in_order(["probe-aside", result], text) and text.partition(result)[2] == ending:
                    usable = [change]
                    break
                usable.append(change)
                if change is changes[0] and (opener := self._call_opener()):
                    changes.insert(1, {"text_with_calls": "spliced", "call_opener": opener})
        if usable:
            self._quirks = replace(self._quirks, **usable[0])

    def _call_opener(self) -> str:
        """What the template writes from where an answer's text would begin up to a call's name or id."""
        answering, calling = (self._render((USER, turn), {}) or "" for turn in (ANSWER, _CALLING))
        head, answer, _ = answering.partition(ANSWER.content)
        if not answer or not calling.startswith(head):
            return ""
        return calling[len(head) :].partition(CALLS[0].name)[0].partition(CALLS[0].id)[0]

    def _probe_reasoning_field(self, shown: list[str]) -> None:
        """Finds the message field from which the template prints past reasoning."""
        fields = _candidates(
            "reasoning", "reasoning_content", "thinking", "reasoning", "parts", "blocks"
        )
        calling = (USER, replace(_CALLING, reasoning="probe-thought"), RESULTS[0])
        answering = (USER, replace(ANSWER, reasoning="probe-thought"))
        for messages, words in ((calling, shown), (answering, ["probe-answer"])):
            for change in fields:
                text = self._render(messages, change, options=self._quirks.thinking_on) or ""
                printed_as_data = re.search(r"""probe-thought['"]""", text)
                if _in_order(["probe-thought", *words], text) and not printed_as_data:
                    self._quirks = replace(self._quirks, **change)
                    return

    def _probe_system_after_result(self) -> None:
        """A system message in mid-task must leave the prompt up to the result as it was."""
        task = (USER, replace(_CALLING, reasoning="probe-thought"), RESULTS[0])
        plain, followed = (
            self._render(messages, {}, options=self._quirks.thinking_on) or ""
            for messages in (task, (*task, SYSTEM))
        )
        head = plain.partition(RESULTS[0].content)[0]
        shown = followed.startswith(head) and SYSTEM.content in followed[len(head) :]
        self._quirks = replace(self._quirks, system_after_result=shown and self._quirks.late_system)

    def _probe_images_in_results(self) -> None:
        """A model knows images in results only if its template writes a marker for each of them."""
        results = (replace(RESULTS[0], images=((0, _IMAGE),) * count) for count in (1, 2))
        one, two = (self._render((*_ROUND[:2], result), {}) or "" for result in results)
        printed_as_data = re.search(r"""['"]type['"]: ?['"]image""", two)
        is_marked = len("".join(two.split())) > len("".join(one.split())) and not printed_as_data
        # A result that becomes a user message has its images where they belong.
        shown = is_marked or not self._quirks.native_results
        self._quirks = replace(self._quirks, images_in_results=shown)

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
        on = self._quirks.thinking_on
        efforts = known_levels(
            self._template.source, lambda level: self._render((USER,), {}, (), on | {name: level})
        )
        self._quirks = replace(self._quirks, effort_variable=name, efforts=efforts)
        for off, default in product((*_NO_EFFORT, "low"), ({}, {name: "high"})):
            if self._quirks.thinking_off or self._adopt_switch(name, default, off):
                return

    def _adopt_switch(self, name: str, on: dict[str, Any], off: object) -> bool:
        # A template may print any word that it is given, so it must itself know the one for "off".
        is_known = not isinstance(off, str) or off in self._quirks.efforts
        if name in self._template.variables and (is_known or mentions(self._template.source, off)):
            texts = [self._render((USER,), {}, (), options) for options in (on, {name: off})]
            if None not in texts and texts[0] != texts[1]:
                self._quirks = replace(self._quirks, thinking_on=on, thinking_off={name: off})
                return True
        return False

    def _probe_flag(self, name: str, messages: tuple[Message, ...], words: list[str]) -> None:
        """Sets the quirk `name` to False unless the messages show all the words, in order."""
        if not self._adopt_first(messages, words, {}):
            self._quirks = replace(self._quirks, **{name: False})  # type: ignore[arg-type]

    def _adopt_first(
        self,
        messages: tuple[Message, ...],
        words: list[str],
        *changes: dict[str, Any],
        tools: tuple[Tool, ...] = TOOLS,
    ) -> bool:
        """Adopts the first change under which all the words appear in order. False if there is none."""
        for change in changes:
            text = self._render(messages, change, tools)
            if text is not None and _in_order(words, text):
                self._quirks = replace(self._quirks, **change)
                return True
        return False

    def _render(
        self,
        messages: tuple[Message, ...],
        change: dict[str, Any],
        tools: tuple[Tool, ...] = TOOLS,
        options: dict[str, Any] | None = None,
    ) -> str | None:
        quirks = replace(self._quirks, **change)
        try:
            return render(self._template, messages, tools, self._format, quirks, options)
        except TemplateLimitError:
            raise
        except TemplateError:
            return None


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
