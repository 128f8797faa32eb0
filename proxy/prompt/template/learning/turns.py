"""Rendering an assistant's message, and cutting out the text that the model itself would generate."""

import time
from dataclasses import dataclass, field, replace
from typing import Any

from proxy.core.errors import TemplateError
from proxy.core.request import Message, PastCall
from proxy.core.schema import type_of
from proxy.core.tools import Tool
from proxy.prompt.render.renderer import NO_GENERATION_PROMPT, Renderer
from proxy.prompt.template.learning.markup import SLOTS, common_start, last_marker
from proxy.prompt.template.probes import TOOLS, USER, render_probe
from proxy.prompt.template.sandbox import TemplateLimitError

_MAX_SECONDS = 10.0
"""The CPU time for all the probes of one template together."""
_MAX_CHARACTERS = 8000
"""How much of a rendered turn is analysed."""
_MAX_INSTRUCTIONS = 50_000
"""How many characters of a whole prompt are searched for instructions."""
_PLACEHOLDER_EOS = "<|probe_eos|>"
_NEXT = "probe-next"
"""The text of the message after a probe, which shows where the probe's turn is over."""


class UnlearnableError(TemplateError):
    """No grammar can be learned from a template. The message is a clause that can follow "since"."""


@dataclass(frozen=True)
class RenderedTurn:
    """A rendered assistant message, divided at the point where the model begins to generate."""

    prompt: str
    """The text from the end of the user's question up to that point, as a history has it."""
    generation_suffix: str
    """The end of the generation prompt that a history leaves out, such as an opening `<think>`."""
    output: str
    """The model's text, with whatever the template puts after it."""


@dataclass(frozen=True)
class TurnRenderer(Renderer):
    """Renders probe messages until a deadline. Its `format` is used only for the calls' ids."""

    deadline: float = field(default_factory=lambda: time.thread_time() + _MAX_SECONDS)
    """A reading of this thread's CPU time, so a renderer must stay on the thread that made it."""

    @property
    def eos(self) -> str:
        """The model's end token or, if that is unknown, a placeholder that shows where it would go."""
        return self.template.eos or _PLACEHOLDER_EOS

    def prompt(self, options: dict[str, Any]) -> str:
        return self._tail((USER,), TOOLS, options)

    def instructions(self) -> str:
        """A whole prompt with a tool in it."""
        return self._render((USER,), TOOLS, {})[:_MAX_INSTRUCTIONS]

    def after_user(self) -> str:
        """What the template writes after the user's text when there is no generation prompt."""
        return self._tail((USER,), TOOLS, NO_GENERATION_PROMPT)

    def turn(
        self,
        message: Message,
        options: dict[str, Any] | None = None,
        earlier: tuple[Message, ...] = (),
    ) -> RenderedTurn | None:
        """The message rendered as the last one, or else as a past one. None if neither shows it."""
        last = (options or {}) | NO_GENERATION_PROMPT
        turn = self._turn((*earlier, USER), message, (), last)
        if not turn:
            return self.past_turn(message, options, earlier)
        if message.content and turn.output.lstrip().startswith(message.content):
            # Some templates take a last answer as a prefill, and put the generation prompt before it.
            past = self.past_turn(message, options, earlier)
            if past and past.output.lstrip().startswith(message.content):
                return replace(past, output=turn.output)
        return turn

    def past_turn(
        self,
        message: Message,
        options: dict[str, Any] | None = None,
        earlier: tuple[Message, ...] = (),
    ) -> RenderedTurn | None:
        """The message, and all that follows it up to the next one's text."""
        results = tuple(Message("tool", _NEXT, call_id=call.id) for call in message.calls)
        following = results or (Message("user", _NEXT),)
        return self._turn((*earlier, USER), message, following, options or {})

    def _turn(
        self,
        before: tuple[Message, ...],
        message: Message,
        following: tuple[Message, ...],
        options: dict[str, Any],
    ) -> RenderedTurn | None:
        """Renders the history with and without `message`. The model's text begins where they differ."""
        tools = tools_of(message.calls)
        whole = self._tail((*before, message, *following), tools, options)
        whole = whole.partition(_NEXT)[0]
        probe_words = [word for call in message.calls for word in (call.name, call.id)]
        if not any(word in whole for word in probe_words or [message.content[-12:]]):
            return None
        prompt = self._tail(before, tools, options | {"add_generation_prompt": True})
        probe_words += [message.reasoning, message.content[:12], message.content[-12:]]
        head = whole[: min(whole.index(word) for word in probe_words if word and word in whole)]
        shared, start = common_start(prompt, head)
        generation_suffix = prompt[shared:]
        # The generation prompt may differ from a past turn's header in the middle, and still end
        # with the same marker. The model's text then begins after that marker.
        if (last := last_marker(generation_suffix)) and last in head[start:]:
            start, generation_suffix = head.index(last, start) + len(last), ""
        return RenderedTurn(whole[:start], generation_suffix, whole[start:])

    def _tail(
        self, messages: tuple[Message, ...], tools: tuple[Tool, ...], options: dict[str, Any]
    ) -> str:
        """What the template writes after the user's question, or "" if that holds a slot's character."""
        text = self._render(messages, tools, options)
        tail = text.rpartition(USER.content)[2][:_MAX_CHARACTERS]
        return "" if any(slot in tail for slot in SLOTS) else tail

    def _render(
        self, messages: tuple[Message, ...], tools: tuple[Tool, ...], options: dict[str, Any]
    ) -> str:
        """The whole prompt, or "" if the template refuses these messages."""
        if time.thread_time() > self.deadline:
            raise UnlearnableError(f"its probes take more than {_MAX_SECONDS:.0f} seconds")
        try:
            return render_probe(self, messages, tools, options | {"eos_token": self.eos})
        except TemplateLimitError as error:
            raise UnlearnableError(str(error)) from None


def tools_of(calls: tuple[PastCall, ...]) -> tuple[Tool, ...]:
    """Tools that these calls fit, or the standard probe tool if there are no calls."""
    tools = {c.name: Tool(c.name, TOOLS[0].description, _schema_of(c.arguments)) for c in calls}
    return tuple(tools.values()) or TOOLS


def _schema_of(value: Any) -> dict[str, Any]:
    """A schema for `value`. Each node has one type and a description, which strict templates need."""
    schema: dict[str, Any] = {"type": type_of(value), "description": "A value."}
    if isinstance(value, dict):
        schema["properties"] = {key: _schema_of(member) for key, member in value.items()}
        schema |= {"required": list(value), "additionalProperties": {"type": "string"}}
    if isinstance(value, list):
        schema["items"] = _schema_of(value[0] if value else "")
    return schema
