"""What a template can and cannot take. The defaults are those of a template that takes anything."""

from dataclasses import dataclass, field
from typing import Any, Literal

TextWithCalls = Literal["content", "written", "spliced", "apart", "bridged", "reasoning"]


@dataclass(frozen=True)
class Quirks:
    tools: Literal["variable", "system-field", "prompt"] = "variable"
    tools_must_be_list: bool = False
    system: bool = True
    late_system: bool = True
    repeated_roles: bool = True
    opens_without_user: bool = True
    user_after_result: bool = True
    native_calls: bool = True
    native_results: bool = True
    parallel_calls: bool = True
    arguments_as_text: bool = False
    null_content: bool = False
    short_ids: bool = False
    text_with_calls: TextWithCalls = "content"
    call_opener: str = ""
    """What the template writes before the name of a turn's first call. Spliced text goes before it."""
    reasoning: str = "reasoning_content"
    """The message field for past reasoning; or "parts" or "blocks", which are kinds of content."""
    reasoning_required: bool = False
    thinking_on: dict[str, Any] = field(default_factory=dict)
    thinking_off: dict[str, Any] = field(default_factory=dict)
