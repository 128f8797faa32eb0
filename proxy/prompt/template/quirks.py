"""What a chat template accepts and what it does not, as `probing` finds it."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from proxy.core.request import Message

LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
EFFORT_VARIABLE = re.compile(r"\b(?:reasoning|thinking)_(?:effort|strength|level)\b")
"""The names under which templates read the level."""

TextWithCalls = Literal["content", "written", "spliced", "apart", "bridged", "reasoning"]
"""How to pass an assistant message that has both text and calls, so that the text is shown.

- "content": as it is, with the text in `content`.
- "written": we write the calls after the text in `content`, and pass no `tool_calls`.
- "spliced": without the text, which the renderer then inserts into the rendered prompt.
- "apart": as two assistant messages, the text and then the calls.
- "bridged": the same, with a short user message between the two.
- "reasoning": with the text as a part of the message's reasoning.
"""


class TurnShape(NamedTuple):
    """Which parts an assistant message has. A template may frame each combination differently."""

    reasoning: bool
    text: bool
    calls: bool

    @classmethod
    def of(cls, turn: Message) -> "TurnShape":
        return cls(bool(turn.reasoning), bool(turn.content), bool(turn.calls))


@dataclass(frozen=True)
class ReasoningFrame:
    """What a template writes just before a turn's text, or else before the name of its first call.

    In an earlier task that is `past`. In mid-task it is `before`, the reasoning, and `after`.
    """

    shape: TurnShape
    past: str
    before: str
    after: str


@dataclass(frozen=True)
class Quirks:
    """The defaults describe a template that accepts everything."""

    tools: Literal["variable", "system-field", "prompt"] = "variable"
    """Where the tools go: in a variable, in a field of the system message, or in our own prompt."""
    tools_must_be_list: bool = False
    """Whether a request without tools needs `tools=[]`, because the template fails on None."""
    content_as_parts: bool = False
    """Whether a message's content must be a list of parts, and not a string."""
    system: bool = True
    """Whether it shows a system message at the start."""
    late_system: bool = True
    """Whether it shows a later system message in its place."""
    system_after_result: bool = True
    """Whether it does so after a tool's result too, without taking it for the start of a new task."""
    repeated_roles: bool = True
    """Whether two messages in a row may have the same role."""
    opens_without_user: bool = True
    """Whether the assistant may speak before the user has."""
    user_after_result: bool = True
    """Whether a user message may directly follow a tool's result."""
    native_calls: bool = True
    """Whether it writes `tool_calls`. If not, we write the calls into the message's content."""
    native_results: bool = True
    """Whether it shows the role `tool`. If not, a result becomes a user message."""
    images_in_results: bool = True
    """Whether a tool's result may hold an image. If not, the image follows in a user message."""
    parallel_calls: bool = True
    """Whether one message may hold several calls."""
    arguments_as_text: bool = False
    """Whether a call's arguments must be passed as a JSON string, and not as a mapping."""
    null_content: bool = False
    """Whether a message with calls and no text needs None as its content, and not ""."""
    short_ids: bool = False
    """Whether a call's id must be nine letters and digits."""
    text_with_calls: TextWithCalls = "content"
    call_opener: str = ""
    """What the template writes before the name of a turn's first call. Spliced text goes before it."""
    reasoning: str = "reasoning_content"
    """The message field for past reasoning; or "parts" or "blocks", which are kinds of content.

    Where old reasoning is kept it may be "content", where it stands first, between the format's markers.
    """
    reasoning_required: bool = False
    """Whether every assistant message needs that field, even if it is empty."""
    thinking_on: dict[str, Any] = field(default_factory=dict)
    """The variables that turn reasoning on, at the template's own default level."""
    thinking_off: dict[str, Any] = field(default_factory=dict)
    """The variables that turn reasoning off. There are none if the template has no switch."""
    effort_variable: str = ""
    efforts: tuple[str, ...] = ()
    """The levels of reasoning that the variable takes, in ascending order."""

    # The rest lets more of a prompt stay cached: see `--stable-prefix` and `--keep-reasoning`.
    variables: dict[str, Any] = field(default_factory=dict)
    """The template's own variables that put the tools first, or keep the reasoning."""
    tools_first: bool = False
    """Whether the tools are to precede the system text."""
    keeps_reasoning: bool = False
    """Whether the reasoning of earlier tasks is to stay in the prompt."""
    reasoning_frames: tuple[ReasoningFrame, ...] = ()
    """With these, the renderer puts back the reasoning that the template drops from earlier tasks."""

    def nearest_effort(self, wanted: str) -> str:
        """The known level that is nearest to `wanted`, or the higher of two that are equally near."""
        at = LEVELS.index(wanted)
        return min(reversed(self.efforts), key=lambda level: abs(LEVELS.index(level) - at))
