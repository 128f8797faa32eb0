"""A trace as a case for `bench parsers`."""

import json
from functools import cache

from proxy.cases.case import Case
from proxy.core.tools import read_tools
from proxy.formats import Format, builtin_formats, format_from_text
from proxy.inspector.trace import Trace
from proxy.parsing import PROMPT_END
from proxy.runtime.card import ModelCard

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
