"""Finding a template's quirks: render small conversations, and see which of their words show."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from proxy.core.errors import TemplateError
from proxy.core.request import Message, PastCall
from proxy.core.tools import Tool
from proxy.formats import Format
from proxy.formats.rules import CallObject, Kind, Rule
from proxy.prompt.quirks import Quirks
from proxy.prompt.template import Template, TemplateLimitError
from proxy.prompt.variables import render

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

_SYSTEM = Message("system", "probe-system")
_ANSWER = Message("assistant", "probe-answer")
_AGAIN = Message("user", "probe-again")
_CALLING = Message("assistant", calls=CALLS[:1])
_ROUND = (USER, _CALLING, RESULTS[0])

_SWITCHES: tuple[tuple[str, Any, Any], ...] = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("reasoning", True, False),
    ("thinking_mode", "enabled", "disabled"),
    ("thinking_budget", -1, 0),
    ("reasoning_effort", "high", "no_think"),
    ("reasoning_effort", "high", "none"),
    ("reasoning_effort", "high", "low"),
)


def probe(template: Template, format: Format) -> Quirks:
    return _Prober(template, format).run()


class _Prober:
    def __init__(self, template: Template, format: Format) -> None:
        self._template = template
        self._format = format
        self._quirks = Quirks()

    def run(self) -> Quirks:
        first = self._settle_first
        if not first((USER,), ["probe-question"], {}, {"tools_must_be_list": True}, tools=()):
            if not first((USER,), ["probe-question"], {}):
                render(self._template, (USER,), (), self._format, self._quirks)
                raise TemplateError("the chat template does not show the user's message")
        talk = (USER, _ANSWER, _AGAIN)
        first(talk, ["probe-answer"], {}, {"reasoning_required": True})
        self._flag("system", (_SYSTEM, *talk), _texts(_SYSTEM, *talk))
        first((USER,), ["probe-description"], *_each("tools", "variable", "system-field", "prompt"))
        self._flag("repeated_roles", (USER, _AGAIN, _ANSWER, _ANSWER, USER), _texts(USER, _AGAIN))
        late = (_SYSTEM, USER, _ANSWER, Message("system", "probe-late"), _AGAIN)
        self._flag("late_system", late, _texts(*late))
        self._switch()
        self._calls()
        self._flag("opens_without_user", (_SYSTEM, *_ROUND[1:]), ["probe-first", "probe-result-0"])
        self._flag("user_after_result", (*_ROUND, _AGAIN), ["probe-result-0", "probe-again"])
        return self._quirks

    def _calls(self) -> None:
        first = self._settle_first
        spellings = [
            {"null_content": null, "short_ids": short, "arguments_as_text": text}
            for text in (False, True)
            for null in (False, True)
            for short in (False, True)
        ]
        shown = ["probe-first", "probe-result-0"]
        written = {"native_calls": False}
        known = {"tool_call", "'tool'", '"tool"'}
        has_role = (
            any(word in self._template.source for word in known) or self._quirks.tools != "prompt"
        )
        first(
            _ROUND,
            shown,
            *spellings,
            *(spelling | {"native_results": False} for spelling in spellings),
            *([written] if has_role else []),
            written | {"native_results": False},
        )
        self._mend_written_calls(shown)
        as_user = (USER, _CALLING, Message("user", RESULTS[0].content))
        if self._render(_ROUND, {}) == self._render(as_user, {}):
            # The model would take the result for something that the user said.
            self._quirks = replace(self._quirks, native_results=False)
        both = (USER, Message("assistant", calls=CALLS), *RESULTS)
        self._flag("parallel_calls", both, ["probe-first", "probe-second", *_texts(*RESULTS)])
        self._reasoning(shown)
        self._text_with_calls(shown)

    def _mend_written_calls(self, shown: list[str]) -> None:
        """A template that writes past calls wrongly would teach the model to write them so."""
        text, arguments = self._render(_ROUND, {}) or "", CALLS[0].arguments
        if repr(arguments) in text:
            self._settle_first(_ROUND, [json.dumps(arguments)], {"arguments_as_text": True})
        has_object = any(isinstance(node, CallObject) for node in self._format.nodes(Rule("call")))
        if Kind.PYTHON_ARGUMENTS in self._format.kinds(Rule("call")) and not has_object:
            keywords = ",".join(f"{key}={value!r}" for key, value in arguments.items())
            if keywords not in "".join(text.replace('"', "'").split()):
                self._settle_first(_ROUND, shown, {"native_calls": False})

    def _text_with_calls(self, shown: list[str]) -> None:
        """Find how to pass a call's text so that it comes before the result, and the turn goes on."""
        silent = (USER, replace(_CALLING, reasoning="probe-thought"), RESULTS[0])
        spoken = (USER, replace(silent[1], content="probe-aside"), RESULTS[0])
        result = RESULTS[0].content
        ending = (self._render(silent, {}) or "").partition(result)[2]
        # Where text has a frame of its own, a call written into the content would land inside it.
        styles = ("reasoning", "apart") if self._format.text.openers else ("written", "apart")
        changes = _each("text_with_calls", "content", *styles, "bridged")
        usable = []
        for change in changes:  # the list may grow meanwhile
            text = self._render(spoken, change) or ""
            lasts = self._render((*spoken, _ANSWER, _AGAIN), change) is not None
            if lasts and all(word in text for word in ["probe-aside", *shown]):
                if _in_order(["probe-aside", result], text) and text.partition(result)[2] == ending:
                    usable = [change]
                    break
                usable.append(change)
                if change is changes[0] and (opener := self._call_opener()):
                    changes.insert(1, {"text_with_calls": "spliced", "call_opener": opener})
        if usable:
            self._quirks = replace(self._quirks, **usable[0])

    def _call_opener(self) -> str:
        """What stands before a call's name or id, from the place where an answer's text would be."""
        answering, calling = (self._render((USER, turn), {}) or "" for turn in (_ANSWER, _CALLING))
        head, answer, _ = answering.partition(_ANSWER.content)
        if not answer or not calling.startswith(head):
            return ""
        return calling[len(head) :].partition(CALLS[0].name)[0].partition(CALLS[0].id)[0]

    def _reasoning(self, shown: list[str]) -> None:
        fields = _each("reasoning", "reasoning_content", "thinking", "reasoning", "parts", "blocks")
        calling = (USER, replace(_CALLING, reasoning="probe-thought"), RESULTS[0])
        answering = (USER, replace(_ANSWER, reasoning="probe-thought"))
        for messages, words in ((calling, shown), (answering, ["probe-answer"])):
            for change in fields:
                text = self._render(messages, change, options=self._quirks.thinking_on) or ""
                printed_as_data = re.search(r"""probe-thought['"]""", text)
                if _in_order(["probe-thought", *words], text) and not printed_as_data:
                    self._quirks = replace(self._quirks, **change)
                    return

    def _switch(self) -> None:
        source = self._template.source
        for name, on, off in _SWITCHES:
            spelled = (
                not isinstance(off, str) or off == "low" or re.search(f"['\"]{off}['\"]", source)
            )
            if name in self._template.variables and spelled:
                texts = [self._render((USER,), {}, (), {name: value}) for value in (on, off)]
                if None not in texts and texts[0] != texts[1]:
                    self._quirks = replace(
                        self._quirks, thinking_on={name: on}, thinking_off={name: off}
                    )
                    return

    def _flag(self, name: str, messages: tuple[Message, ...], words: list[str]) -> None:
        if not self._settle_first(messages, words, {}):
            self._quirks = replace(self._quirks, **{name: False})  # type: ignore[arg-type]

    def _settle_first(
        self,
        messages: tuple[Message, ...],
        words: list[str],
        *changes: dict[str, Any],
        tools: tuple[Tool, ...] = TOOLS,
    ) -> bool:
        """Adopt the first change under which all the words show, in order."""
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


def _each(name: str, *values: Any) -> list[dict[str, Any]]:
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
