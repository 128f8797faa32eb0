"""A trace, as the page shows it. All this is worked out only when someone looks."""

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

_AROUND = 120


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
    finish: Any = "length" if trace.status not in ("stop", "tool_calls") else "stop"
    tools = read_tools(json.loads(trace.tools))
    case = Case(trace.id, model.format, tools, trace.output, trace.prompt[-PROMPT_END:], finish)
    parsed = describe(case, running=trace.status == "running")
    seen, taken_back = {repair["kind"] for repair in parsed["repairs"]}, iter(trace.taken_back)
    located = {detail for _, _, detail in trace.overruled}
    for repair in trace.repairs:
        if repair.kind not in (*seen, RepairKind.FORCED_STRUCTURE) and repair.detail not in located:
            again = (
                {"before": next(taken_back, ""), "after": trace.output}
                if repair.kind == RepairKind.REGENERATED
                else {}
            )
            parsed["repairs"].append(asdict(repair) | again)
    return (
        summary(trace)
        | parsed
        | {
            "calls": [shown_call(call) for call in trace.calls],
            RepairKind.OVERRULED: trace.overruled,
            "prompt": trace.prompt,
            "first_seconds": trace.first_seconds,
            "seconds": trace.seconds,
            "context_size": model.info.context_size,
            "context": _context(trace, model),
            "divergence": _divergence(trace, earlier),
            "case": _as_line(case, trace),
        }
    )


def _context(trace: Trace, model: LoadedModel) -> list[tuple[str, int]]:
    """Estimates, since each template spells tools its own way. The rest is history and markup."""
    count = model.prompt_encoder.count
    parts = [("system prompt", count(trace.system) if trace.system else 0)]
    for tool in json.loads(trace.tools):
        if tool["name"] not in trace.unlisted:
            parts.append((f"tool {tool['name']}", count(json.dumps(tool, ensure_ascii=False))))
    rest = trace.usage.prompt_tokens - sum(size for _, size in parts)
    return [*parts, ("history and markup", max(rest, 0))]


def _divergence(trace: Trace, earlier: list[Trace]) -> Json | None:
    """Where the prompt leaves the closest earlier one, unless it simply continues it."""
    prompt, best, then, at = trace.prompt, None, "", 0
    for other in earlier:
        text = other.prompt + other.output_as_read
        shared = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071
        if shared >= at:
            best, then, at = other, text, shared
    if best is None or at in (len(prompt), len(then)):
        return None
    return {
        "from": best.id,
        "shared": prompt[max(0, at - _AROUND) : at],
        "then": then[at : at + _AROUND],
        "now": prompt[at : at + _AROUND],
    }


def _as_line(case: Case, trace: Trace) -> str:
    """It expects what the parser gives today. Whoever saves it corrects that."""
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
