"""Probes: small made-up conversations whose words are easy to find in a template's output.

Each module that finds something out about a template renders them with `render_probe`.
"""

from dataclasses import replace
from typing import Any

from proxy.core.errors import TemplateError
from proxy.core.request import Message, PastCall
from proxy.core.tools import Tool
from proxy.prompt.render.renderer import Renderer
from proxy.prompt.template.sandbox import TemplateLimitError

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
CALLING = Message("assistant", calls=CALLS[:1])
THOUGHT = "probe-thought"
ASIDE = "probe-aside"
"""The text of a message that also has calls."""

TALK = (USER, ANSWER, FOLLOW_UP)
ROUND = (USER, CALLING, RESULTS[0])


def render_probe(
    renderer: Renderer,
    messages: tuple[Message, ...] = (USER,),
    tools: tuple[Tool, ...] = TOOLS,
    options: dict[str, Any] | None = None,
    *,
    ignore_limits: bool = False,
) -> str:
    """The prompt, or "" if the template refuses the probe. `options` are added to the renderer's.

    A template that exceeds the sandbox's limits would be as slow on every other probe, so that error
    is raised, unless `ignore_limits` makes it one more refusal.
    """
    if options:
        renderer = replace(renderer, options=renderer.options | options)
    try:
        return renderer.render(messages, tools)
    except TemplateError as error:
        if isinstance(error, TemplateLimitError) and not ignore_limits:
            raise
        return ""


def text_between(prompt: str, first: str, second: str) -> str:
    """What follows the word `first` in a probe's prompt, up to the word `second` or the end."""
    return prompt.partition(first)[2].partition(second)[0]
