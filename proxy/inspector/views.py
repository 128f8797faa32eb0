"""A trace, as the page shows it. It is computed on request, so that tracing stays cheap."""

import json
import os
from dataclasses import asdict
from typing import Any

from proxy.cases.case import Case
from proxy.core.events import RepairKind
from proxy.core.tools import read_tools
from proxy.inspector.parsed import describe, shown_call
from proxy.inspector.traces import Trace
from proxy.parsing import PROMPT_END
from proxy.runtime.model import LoadedModel

Json = dict[str, Any]

_EXCERPT_CHARACTERS = 120
"""How much is shown on each side of the place where two prompts diverge."""


def summary(trace: Trace) -> Json:
    return asdict(trace.usage) | {
        "id": trace.id,
        "time": trace.time,
        "title": trace.title,
        "status": trace.status,
        "call_names": [call.name for call in trace.calls],
        "repair_count": len(trace.repairs),
    }


def detail(trace: Trace, earlier: list[Trace], model: LoadedModel) -> Json:
    """All that the page shows of one trace. `earlier` are the older traces, to compare it with."""
    finish: Any = "length" if trace.status not in ("stop", "tool_calls") else "stop"
    tools = read_tools(json.loads(trace.tools))
    case = Case(trace.id, model.format, tools, trace.output, trace.prompt[-PROMPT_END:], finish)
    parsed = describe(case, running=trace.status == "running")
    # Parsing again finds only the parser's repairs. Add the turn's own, apart from the overruled
    # tokens, which the page marks in the output itself.
    seen, taken_back = {repair["kind"] for repair in parsed["repairs"]}, iter(trace.taken_back)
    located = {detail for _, _, detail in trace.overruled}
    for repair in trace.repairs:
        if repair.kind not in (*seen, RepairKind.FORCED_STRUCTURE) and repair.detail not in located:
            before_and_after = (
                {"before": next(taken_back, ""), "after": trace.output}
                if repair.kind == RepairKind.REGENERATED
                else {}
            )
            parsed["repairs"].append(asdict(repair) | before_and_after)
    return (
        summary(trace)
        | parsed
        | {
            "calls": [shown_call(call) for call in trace.calls],
            "overruled": trace.overruled,
            "prompt": trace.prompt,
            "first_seconds": trace.first_seconds,
            "seconds": trace.seconds,
            "context_size": model.info.context_size,
            "context": _context_shares(trace, model),
            "divergence": _divergence(trace, earlier),
            "matched_characters": _matched_characters(trace, model),
            "case": _case_line(case, trace),
        }
    )


def _context_shares(trace: Trace, model: LoadedModel) -> list[tuple[str, int]]:
    """The tokens of each part of the prompt. These are estimates, as templates differ in markup."""
    count = model.prompt_encoder.count
    parts = [("system prompt", count(trace.system) if trace.system else 0)]
    for tool in json.loads(trace.tools):
        if tool["name"] not in trace.unlisted:
            parts.append((f"tool {tool['name']}", count(json.dumps(tool, ensure_ascii=False))))
    rest = trace.usage.prompt_tokens - sum(size for _, size in parts)
    return [*parts, ("history and markup", max(rest, 0))]


def _matched_characters(trace: Trace, model: LoadedModel) -> int | None:
    """How much of the prompt's text the first `diverged_at` tokens spell, for `bench replay`.

    It is counted from the end, since a tokenizer may put a BOS token or a space at the start.
    """
    usage, vocabulary = trace.usage, model.vocabulary
    if vocabulary.discover:  # an upstream does not list its tokens
        return None
    if usage.diverged_at >= usage.prompt_tokens:
        return len(trace.prompt)
    new = vocabulary.tokenize(trace.prompt, False)[usage.diverged_at - usage.prompt_tokens :]
    text = b"".join(vocabulary.pieces[token] for token in new).decode(errors="ignore")
    return max(len(trace.prompt) - len(text), 0)


def _divergence(trace: Trace, earlier: list[Trace]) -> Json | None:
    """Where the prompt first differs from the earlier turn that shares the longest prefix with it.

    This shows why a prompt missed the cache. It is None if one text merely continues the other.
    """
    prompt, closest, closest_text, at = trace.prompt, None, "", 0
    for other in earlier:
        text = other.prompt + other.output_in_context
        shared = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071
        if shared >= at:
            closest, closest_text, at = other, text, shared
    if closest is None or at in (len(prompt), len(closest_text)):
        return None
    return {
        "from": closest.id,
        "shared": prompt[max(0, at - _EXCERPT_CHARACTERS) : at],
        "then": closest_text[at : at + _EXCERPT_CHARACTERS],
        "now": prompt[at : at + _EXCERPT_CHARACTERS],
    }


def _case_line(case: Case, trace: Trace) -> str:
    """A line for a case file. It expects the parser's present result, for the user to correct."""
    parsed = case.parse()
    calls = [{"name": call.name, "arguments": call.arguments} for call in parsed.calls]
    line = {
        "id": f"saved-{int(trace.time)}-{trace.id}",
        "kind": "saved",
        "format": case.format.name,
        "prompt_end": case.prompt_end,
        "tools": [{"type": "function", "function": tool.definition} for tool in case.tools],
        "output": case.output,
        "finish": case.finish,
        "expect": {"content": parsed.content, "reasoning": parsed.reasoning, "tool_calls": calls},
    }
    return json.dumps(line)
