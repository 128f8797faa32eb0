"""A trace's prompt as the page shows it, and the trace as a case. Both are made only on request."""

import base64
import json
from bisect import bisect_left
from dataclasses import asdict
from functools import cache

from proxy.cases.case import Case
from proxy.core.tools import read_tools
from proxy.formats import Format, builtin_formats, format_from_text
from proxy.inspector.output import Json
from proxy.inspector.trace import Trace
from proxy.parsing import PROMPT_END
from proxy.prompt.contents import ImageSummary
from proxy.runtime.catalog import ModelCard
from proxy.turn.snapshot import PromptAnalysis

_EXCERPT_CHARACTERS = 120
"""How much is shown on each side of the place where two prompts diverge."""


def describe_prompt(trace: Trace, analysis: PromptAnalysis, earlier: list[Trace]) -> Json:
    """It is for a worker thread. `bench replay` reads `matched_characters`."""
    prompt = trace.prompt
    return {
        "prompt": prompt.text,
        "images": [_described(image) for image in prompt.contents.images],
        "context": analysis.shares and [asdict(share) for share in analysis.shares],
        "divergence": _divergence(prompt.text, earlier),
        "matched_characters": analysis.matched_characters,
    }


def _described(image: ImageSummary) -> Json:
    """The page may load pictures only from data URLs. This is our own JPEG, never a client's file."""
    url = f"data:image/jpeg;base64,{base64.b64encode(image.thumbnail).decode()}"
    return asdict(image) | {"thumbnail": url}


def _divergence(prompt: str, earlier: list[Trace]) -> Json | None:
    """Where the prompt first differs from the earlier turn that shares the longest prefix with it.

    This shows why a prompt missed the cache. It is None if one text merely continues the other.
    """
    closest, closest_text, at = None, "", 0
    for other in earlier:
        text = other.prompt.text + other.turn.text_with_asides
        if (shared := _shared_length(prompt, text)) >= at:
            closest, closest_text, at = other.id, text, shared
    if closest is None or at in (len(prompt), len(closest_text)):
        return None
    return {
        "from": closest,
        "shared": prompt[max(0, at - _EXCERPT_CHARACTERS) : at],
        "then": closest_text[at : at + _EXCERPT_CHARACTERS],
        "now": prompt[at : at + _EXCERPT_CHARACTERS],
    }


def _shared_length(left: str, right: str) -> int:
    ends = range(1, len(left) + 1)
    return bisect_left(ends, True, key=lambda end: not right.startswith(left[:end]))


_format = cache(format_from_text)


def format_of(card: ModelCard) -> Format:
    return _format(card.format, card.grammar) if card.grammar else builtin_formats()[card.format]


def case_text(trace: Trace, card: ModelCard) -> str:
    """The case as indented JSON. A format that is not built in goes into it, so that it runs anywhere.

    A case tests the parser alone, so it expects what the parser gives without the turn around it.
    """
    id, prompt_end = f"saved-{int(trace.time)}-{trace.id}", trace.prompt.text[-PROMPT_END:]
    tools, ended = read_tools(json.loads(trace.tools)), trace.status in ("stop", "tool_calls")
    case = Case(
        id, format_of(card), tools, trace.turn.text, prompt_end, "stop" if ended else "length"
    )
    parsed = case.parse()
    calls = [{"name": call.name, "arguments": call.arguments} for call in parsed.calls]
    own = {"format": f"{card.format}.lark", "grammar": card.grammar}
    fields = {
        "id": id,
        "kind": "saved",
        "output": case.output,
        "expect": {"content": parsed.content, "reasoning": parsed.reasoning, "tool_calls": calls},
        "finish": case.finish,
        "prompt_end": prompt_end,
        **(own if card.grammar else {"format": card.format}),
        "tools": [{"type": "function", "function": tool.definition} for tool in case.tools],
    }
    return json.dumps(fields, indent=2, ensure_ascii=False)
