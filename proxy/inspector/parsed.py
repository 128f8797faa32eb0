"""A model's text, cut into what the parser made of each part."""

from bisect import bisect, bisect_left
from typing import Any

from proxy.cases.case import Case
from proxy.core.events import Event, Reasoning, Repair, Text, ToolCall
from proxy.parsing import Span, SpanScanner, is_attempt

_MAX_REPAIRS = 100
_MAX_SHOWN = 10_000


def describe(case: Case, *, running: bool = False) -> dict[str, Any]:
    scanner, text = SpanScanner(case.format, case.tools, case.prompt_end), case.output
    events = scanner.feed(text)
    open_at = [scanner.opening.start] if scanner.opening else []
    events += [] if running else scanner.finish(case.finish)
    starts = [*(attempt.block_start for attempt in scanner.attempts), *open_at]
    ordered, spans, at = sorted(starts), [], 0
    for start, end, kind in [*scanner.spans, (len(text), len(text), "text")]:
        if start > at:
            is_call = bisect_left(ordered, at) < bisect_left(ordered, start)
            spans.append((at, start, "call" if is_call else "marker"))
        if end > max(at, start):
            spans.append((max(at, start), end, kind))
        at = max(at, end)
    return {
        "spans": [{"kind": kind, "text": text[start:end]} for start, end, kind in spans],
        "content": "".join(event.text for event in events if isinstance(event, Text)),
        "reasoning": "".join(event.text for event in events if isinstance(event, Reasoning)),
        "calls": [shown_call(event) for event in events if isinstance(event, ToolCall)],
        "repairs": _repairs(events, starts, spans, text),
    }


def shown_call(call: ToolCall) -> str:
    return f"{call.name} {call.arguments_json}"


def _repairs(
    events: list[Event], starts: list[int], spans: list[Span], text: str
) -> list[dict[str, str]]:
    """A repair belongs to the call that follows it, or else to the last one."""
    outcomes = [event for event in events if is_attempt(event)]
    ends = [end for _, end, _ in spans]
    repairs: list[dict[str, str]] = []
    earlier = 0
    for event in events:
        if isinstance(event, Repair) and len(repairs) < _MAX_REPAIRS:
            number = max(0, min(earlier, len(starts) - 1))
            start = starts[number] if starts else 0
            end = ends[at] if (at := bisect(ends, start)) < len(ends) else len(text)
            outcome = outcomes[number] if number < len(outcomes) else None
            after = shown_call(outcome) if isinstance(outcome, ToolCall) else "(no call)"
            repairs.append(
                {
                    "kind": event.kind,
                    "detail": event.detail,
                    "before": _shortened(text[start:end]),
                    "after": _shortened(after),
                }
            )
        earlier += is_attempt(event)
    return repairs


def _shortened(text: str) -> str:
    """A run of calls is one span, which each of its repairs would otherwise repeat whole."""
    return text if len(text) <= _MAX_SHOWN else text[:_MAX_SHOWN] + "..."
